import os
import shlex
import subprocess

from samples import TINY, setting_flags
from watching import FLIPDIAL, stages


def test_a_full_disk_stops_the_run_with_the_reason_and_keeps_what_is_finished(data, tmp_path):
    """The store is a real file system with room for every stage before training, and for no checkpoint."""
    (tmp_path / "small").mkdir()
    run = shlex.join([FLIPDIAL, "run", "--data", str(data), "--models", "a", "--store", "small", *setting_flags(TINY)])
    script = f"mount -t tmpfs -o size=400k none small && {{ {run}; echo status $? >&2; {run} --dry-run; }}"
    apart = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    said = subprocess.run(
        [*apart, "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=600
    ).stderr
    full, _, afterwards = said.partition("status 2\n")
    assert "No space left on device" in full.partition("error: ")[2] and "Traceback" not in said, said
    assert stages(full, "failed") == {"train a"}
    assert stages(afterwards, "cached") == stages(full, "done") >= {"vocab", "word2vec", "features precomputed"}

import re
from random import Random

from PIL import ImageColor

from flipdial.data.folder import DataFolder
from flipdial.data.scenes import BACKGROUNDS, COLOURS, PLACES, SIDE, Scene, converse, write_scenes
from flipdial.data.visdial import read_dialogues


def test_scenes_are_read_like_real_data_and_are_seeded(tmp_path):
    for name in ("one", "two"):
        write_scenes(tmp_path / name, train=5, val=4, seed=3)
    folder = DataFolder(tmp_path / "one")
    dialogues, candidates = read_dialogues(folder.dialogues("val"))
    assert dialogues.rounds.tolist() == [10] * 4
    assert [len(set(options)) for options in candidates.options.tolist()] == [100] * 40
    assert len(folder.images(set(range(20)))) == 9
    assert folder.dialogues("val").read_bytes() == (tmp_path / "two" / "visdial_1.0_val.json").read_bytes()


def test_answers_agree_with_the_pixels():
    checked = 0
    for seed in range(50):
        scene = Scene.random(Random(seed))
        image = scene.draw()
        painted = {colour for _, colour in image.getcolors()}
        for question, answer in converse(scene, Random(seed))[1]:
            if colour := re.fullmatch(r"is anything (\w+)", question):
                assert (ImageColor.getrgb(COLOURS[colour[1]]) in painted) == (answer == "yes")
                checked += 1
            if place := re.fullmatch("is something in the (.+)", question):
                centre = image.getpixel(tuple(quarter * SIDE // 4 for quarter in PLACES[place[1]]))
                assert (centre != ImageColor.getrgb(BACKGROUNDS[scene.background])) == (answer == "yes")
    assert checked > 50


def test_most_questions_need_the_pixels_and_dialogues_refer_back():
    answers, asked = {}, []
    for seed in range(4000):
        caption, rounds = converse(Scene.random(Random(seed)), Random(-seed))
        for (before, reply), (question, answer) in zip([("", ""), *rounds], rounds, strict=False):
            asked.append((caption, (before, reply) if question.endswith(" it") else None, question))
            answers.setdefault(asked[-1], set()).add(answer)
    assert sum(len(answers[situation]) > 1 for situation in asked) / len(asked) > 0.5
    assert sum(antecedent is not None for _, antecedent, _ in asked) / len(asked) > 0.05

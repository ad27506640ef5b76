"""The page's one way of taking a photo."""

from pathlib import Path
from typing import Any

import gradio as gr


def photo_upload(**options: Any) -> gr.Image:
    """Gives the path of an uploaded file, unopened. Gradio's own would also fetch any address that a visitor names.

    Its methods are replaced, since Gradio writes a stub file into the package of whoever subclasses a component.
    """
    image = gr.Image(type="filepath", sources=["upload", "clipboard"], buttons=[], **options)
    keep = image.async_move_resource_to_block_cache

    async def keep_unless_remote(path: Any) -> Any:
        if "://" in str(path):
            raise gr.Error("Upload the photo itself, and not its address.", print_exception=False)
        return await keep(path)

    def uploaded_path(payload: Any) -> str | None:
        if payload is None:
            return None
        if not payload.path or not Path(payload.path).resolve().is_relative_to(image.GRADIO_CACHE):
            raise gr.Error("Upload the photo first.", print_exception=False)
        return str(payload.path)

    image.async_move_resource_to_block_cache, image.preprocess = keep_unless_remote, uploaded_path
    return image

"""The reader of image files, folders of them and PIL images."""

import os
from pathlib import Path
from typing import Any

from PIL import Image

from flatshot.core.episodes import Nested
from flatshot.datasets.images.folders import list_classes, list_images
from flatshot.datasets.images.reading import read_images
from flatshot.prediction.readers.arrays import Reader, is_list_of
from flatshot.prediction.readers.items import Items


class ImageReader(Reader):
    input_names = ("images",)

    def gather(self, raw: Any) -> Items:
        raw = [raw] if isinstance(raw, str | os.PathLike | Image.Image) else raw
        if not is_list_of(raw, str | os.PathLike | Image.Image):
            return super().gather(raw)
        found = [[each] if isinstance(each, Image.Image) else list_images(Path(each).expanduser()) for each in raw]
        images = [image for each in found for image in each]
        return Items(images, [str(image) if isinstance(image, Path) else "image" for image in images])

    def examples(self, source: Any) -> Items:
        is_path = isinstance(source, str | os.PathLike)
        return super().examples(list_classes(Path(source).expanduser()) if is_path else source)

    def read(self, items: Items) -> tuple[Nested, ...]:
        if isinstance(items.values, list):
            return (read_images(items.values, self.spec),)
        return (items.values.float(),)

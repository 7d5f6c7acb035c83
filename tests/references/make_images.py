#!/usr/bin/env python3
"""Write image files of many kinds, and beside each the picture that Pillow shows for it.

make_images.py FIXTURES_DIR
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps, TiffImagePlugin

SUBFILE_TYPE, PAGE, PREVIEW = 254, 0, 1


def write_tiff(path: Path, pictures: list[tuple[Image.Image, int]]) -> None:
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for picture, kind in pictures:
            picture.save(file, "TIFF", tiffinfo={SUBFILE_TYPE: kind})
            file.newFrame()


def write_files(folder: Path, several: Path) -> None:
    down, across = np.mgrid[:24, :40]
    colour = Image.fromarray(np.dstack([across * 6, down * 10, 250 - across * 3 - down * 4]).astype(np.uint8))
    turned = Image.Exif()
    turned[0x0112] = 6
    text = Image.new("RGBA", colour.size, (0, 0, 0, 0))
    ImageDraw.Draw(text).text((4, 4), "Hello", fill="black")

    colour.save(folder / "rotated.jpg", exif=turned, quality=95, subsampling=0)
    colour.save(folder / "progressive.jpg", progressive=True, quality=95, subsampling=0)
    colour.convert("CMYK").save(folder / "cmyk.jpg", quality=95)
    colour.convert("L").save(folder / "grey.jpg", quality=95)
    colour.save(folder / "misnamed.jpg", format="PNG")
    colour.save(folder / "rotated.png", exif=turned)
    colour.quantize(16).save(folder / "palette.png")
    colour.convert("1").save(folder / "bilevel.png")
    Image.fromarray((across * 1600 + down).astype(np.uint16)).save(folder / "16-bit.png")
    text.save(folder / "transparent.png")
    text.save(folder / "lossless.webp", lossless=True)
    colour.save(folder / "animated.gif", save_all=True, append_images=[ImageOps.invert(colour)])
    colour.save(folder / "plain.bmp")
    colour.save(folder / "plain.tiff")
    colour.convert("CMYK").save(folder / "cmyk.tiff", compression="tiff_lzw")
    colour.quantize(16).save(folder / "palette.bmp")

    # Cameras and scanners add a smaller copy of the picture.
    preview, other = colour.reduce(4), ImageOps.invert(colour)
    colour.save(
        folder / "preview.jpg", "MPO", save_all=True, append_images=[preview], quality=95, subsampling=0
    )
    write_tiff(folder / "preview.tiff", [(colour, PAGE), (preview, PREVIEW)])
    write_tiff(several / "preview-then-page.tiff", [(colour, PAGE), (preview, PREVIEW), (other, PAGE)])
    colour.save(several / "pages.tiff", save_all=True, append_images=[other])


def shown(path: Path) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


if __name__ == "__main__":
    files, pictures, several = (Path(sys.argv[1], "images", name) for name in ("files", "shown", "several"))
    for made in (files, pictures, several):
        made.mkdir(parents=True, exist_ok=True)
    write_files(files, several)
    for file in files.iterdir():
        shown(file).save(pictures / f"{file.name}.png")

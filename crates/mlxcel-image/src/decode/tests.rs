use std::path::PathBuf;

use super::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images").join(name)
}

#[test]
fn every_kind_of_file_gives_the_picture_that_pillow_shows() {
    let mut count = 0;
    for entry in std::fs::read_dir(fixture("files")).unwrap().map(|entry| entry.unwrap()) {
        let name = entry.file_name().into_string().unwrap();
        let shown = image::open(fixture(&format!("shown/{name}.png"))).unwrap().into_rgb8();
        let image = Image::open(entry.path()).unwrap_or_else(|error| panic!("{error}"));
        let decoded = image.on(Backdrop::White);
        assert_eq!(decoded.dimensions(), shown.dimensions(), "{name}");
        // JPEG decoders may round and upsample colour differently.
        let tolerance = if name.ends_with(".jpg") { 6 } else { 1 };
        let error = decoded.iter().zip(shown.iter()).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        assert!(error <= tolerance, "{name} is off by {error}");
        count += 1;
    }
    assert_eq!(count, 18);
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for name in [
        "rotated.jpg",
        "progressive.jpg",
        "palette.png",
        "lossless.webp",
        "animated.gif",
        "plain.bmp",
        "plain.tiff",
    ] {
        let bytes = std::fs::read(fixture("files").join(name)).unwrap();
        let error = Image::from_bytes(
            &bytes[..bytes.len() * if name.ends_with("gif") { 3 } else { 9 } / 10],
        )
        .unwrap_err();
        assert!(error.to_string().starts_with("the image is damaged"), "{name}: {error}");
    }
}

#[test]
fn a_tiff_of_several_pages_is_refused_by_name() {
    for name in ["pages.tiff", "preview-then-page.tiff"] {
        let error = Image::open(fixture("several").join(name)).unwrap_err().to_string();
        assert!(error.contains(&format!("{name} is a TIFF of several pages")), "{error}");
    }
}

#[test]
fn a_huge_image_is_refused_from_its_header() {
    let mut bytes = std::fs::read(fixture("files/plain.bmp")).unwrap();
    for at in [18, 22] {
        bytes[at..at + 4].copy_from_slice(&20_000_u32.to_le_bytes());
    }
    assert!(Image::from_bytes(&bytes).unwrap_err().to_string().contains("20000 × 20000 pixels"));
}

#[test]
fn other_files_are_named() {
    let error = Image::open(fixture("../page.txt")).unwrap_err().to_string();
    assert!(error.contains("page.txt is not a JPEG"), "{error}");
    let error = Image::from_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic").unwrap_err().to_string();
    assert!(error.contains("HEIC") && error.contains("convert"), "{error}");
}

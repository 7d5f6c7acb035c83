//! The installed ffmpeg on files that it makes itself. Frame `n` of each has the grey level `4 n`.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use image::RgbImage;
use mlxcel_base::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::metadata::Scan;
use super::{Video, VideoMetadata, frames};
use crate::Limits;

const UNLIMITED: Limits =
    Limits { max_tiles: NonZeroUsize::MAX, check_tokens: &|_| Ok(()), is_abandoned: &|| false };
/// Two seconds of 64 × 48 pixels, with a white square at the top left.
const COUNTING: &str =
    "-f lavfi -i color=s=64x48:r=25:d=2,format=gray,geq=lum=if(lt(X\\,16)*lt(Y\\,16)\\,255\\,4*N)";

fn make(folder: &TempDir, name: &str, arguments: &str) -> PathBuf {
    let mut ffmpeg = Command::new("ffmpeg");
    ffmpeg.current_dir(folder).args(["-v", "error"]).args(arguments.split(' ')).arg(name);
    assert!(ffmpeg.status().expect("these tests need ffmpeg").success(), "{ffmpeg:?}");
    folder.path().join(name)
}

fn read(path: &Path, indices: &[usize]) -> Result<(VideoMetadata, Vec<RgbImage>)> {
    let video = Video::open(path)?;
    let (metadata, mut all) = (VideoMetadata::probe(&video, UNLIMITED)?, Vec::new());
    frames::decode(&video, indices, metadata.size, UNLIMITED, |frame| {
        all.push(frame);
        Ok(())
    })?;
    Ok((metadata, all))
}

fn numbers(frames: &[RgbImage]) -> Vec<usize> {
    frames.iter().map(|frame| (usize::from(frame[(32, 24)][1]) + 2) / 4).collect()
}

#[test]
fn each_container_gives_its_length_and_the_chosen_frames() {
    let folder = TempDir::new().unwrap();
    // An MP4's index is at its end, and a live Matroska stream has none.
    for (name, codec) in [
        ("a.mp4", "mpeg4 -bf 2 -q:v 1"),
        ("a.mkv", "ffv1 -live 1"),
        ("a.avi", "mpeg4 -q:v 1"),
        ("a.ts", "mpeg2video -q:v 1"),
        ("a.gif", "gif"),
    ] {
        let path = make(&folder, name, &format!("{COUNTING} -c:v {codec}"));
        let (metadata, frames) = read(&path, &[0, 1, 17, 30, 49]).unwrap();
        assert_eq!(
            metadata,
            VideoMetadata { frames: 50, fps: 25.0, duration: 2.0, size: (64, 48) },
            "{name}"
        );
        assert_eq!(numbers(&frames), [0, 1, 17, 30, 49], "{name}");
    }
}

#[test]
fn a_trimmed_video_starts_where_its_edit_list_says() {
    let folder = TempDir::new().unwrap();
    make(&folder, "whole.mp4", &format!("{COUNTING} -c:v mpeg4 -q:v 1 -g 50"));
    let (metadata, frames) =
        read(&make(&folder, "a.mp4", "-ss 0.4 -i whole.mp4 -c copy"), &[0, 39]).unwrap();
    assert_eq!((metadata.frames, numbers(&frames)), (40, vec![10, 49]));
}

#[test]
fn a_phones_video_is_turned_upright() {
    let folder = TempDir::new().unwrap();
    let path = make(&folder, "a.mov", &format!("{COUNTING} -c:v png"));
    // The track's matrix, as a phone that is held upright writes it: a quarter turn clockwise.
    let mut bytes = std::fs::read(&path).unwrap();
    let matrix = bytes.windows(4).rposition(|name| name == b"tkhd").unwrap() + 44;
    bytes.splice(
        matrix..matrix + 20,
        [0, 1 << 16, 0, -1 << 16, 0].into_iter().flat_map(i32::to_be_bytes),
    );
    std::fs::write(&path, bytes).unwrap();
    let (metadata, frames) = read(&path, &[0]).unwrap();
    assert_eq!(metadata.size, (48, 64));
    assert_eq!([(2, 2), (45, 2), (45, 20)].map(|at| frames[0][at][1]), [0, 255, 0]);
}

#[test]
fn frames_keep_their_numbers_when_their_size_changes() {
    let folder = TempDir::new().unwrap();
    let parts = [("a.m2v", "64x48"), ("b.m2v", "96x72")].map(|(name, size)| {
        std::fs::read(make(
            &folder,
            name,
            &format!("{COUNTING} -s {size} -c:v mjpeg -q:v 1 -f mjpeg"),
        ))
        .unwrap()
    });
    std::fs::write(folder.path().join("both"), parts.concat()).unwrap();
    let (_, frames) = read(&make(&folder, "a.mkv", "-f mjpeg -i both -c copy"), &[10, 70]).unwrap();
    assert_eq!(numbers(&frames), [10, 20]);
}

#[test]
fn a_file_that_names_other_files_is_no_video() {
    let folder = TempDir::new().unwrap();
    let other = make(&folder, "a.ts", &format!("{COUNTING} -c:v mpeg2video"));
    let other = other.display();
    for text in [
        format!("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nfile:{other}\n#EXT-X-ENDLIST\n"),
        format!("ffconcat version 1.0\nfile '{other}'\n"),
    ] {
        let path = folder.path().join("list.mp4");
        std::fs::write(&path, text).unwrap();
        let error = read(&path, &[0]).unwrap_err().to_string();
        assert!(error.contains("list.mp4 is not an MP4"), "{error}");
    }
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let folder = TempDir::new().unwrap();
    let cut = |name: &str, flags: &str| {
        let path = make(&folder, name, &format!("{COUNTING} -c:v {flags}"));
        let bytes = std::fs::read(&path).unwrap();
        std::fs::write(&path, &bytes[..bytes.len() * 2 / 3]).unwrap();
        path
    };
    for (path, expected) in [
        (cut("a.mov", "png"), "a.mov is damaged"),
        (cut("b.mov", "png -movflags faststart"), "b.mov is damaged"),
        (cut("a.mkv", "ffv1"), "a.mkv is damaged"),
        (make(&folder, "a.m4a", "-f lavfi -i sine=d=0.1"), "a.m4a has no frames of video"),
        (
            make(&folder, "long.mkv", "-f lavfi -i color=s=8x8:r=1/1000:d=8000 -c:v ffv1"),
            "long.mkv is longer than the limit of 2 hours",
        ),
        (
            make(&folder, "large.mkv", "-f lavfi -i color=s=6400x6000:d=0.04 -c:v mjpeg"),
            "large.mkv has frames of more than 36 megapixels",
        ),
    ] {
        let error = read(&path, &[0]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn no_frame_is_taken_after_the_request_is_given_up() {
    let folder = TempDir::new().unwrap();
    let video = Video::open(make(&folder, "a.mkv", &format!("{COUNTING} -c:v ffv1"))).unwrap();
    let taken = Cell::new(0);
    let limits = Limits { is_abandoned: &|| taken.get() == 2, ..UNLIMITED };
    let outcome = frames::decode(&video, &Vec::from_iter(0..50), (64, 48), limits, |_| {
        taken.set(taken.get() + 1);
        Ok(())
    });
    assert!(outcome.unwrap_err().to_string().contains("given up") && taken.get() == 2);
}

fn line() -> impl Strategy<Value = String> {
    let key = prop::sample::select(
        &["pts", "dts", "duration", "flags", "width", "height", "rotation"][..],
    );
    let value = prop_oneof![
        any::<i64>().prop_map(|number| number.to_string()),
        (-2..200i32).prop_map(|number| number.to_string()),
        prop::sample::select(&["N/A", "K_", "_D", ""][..]).prop_map(String::from),
    ];
    prop_oneof![
        6 => (key, value).prop_map(|(key, value)| format!("{key}={value}")),
        1 => (0..3u32, 0..90_000u32).prop_map(|(seconds, units)| format!("time_base={seconds}/{units}")),
        1 => ".{0,12}",
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_ffprobe_prints_the_metadata_are_usable(lines in prop::collection::vec(line(), 0..80)) {
        let mut scan = Scan::default();
        lines.iter().for_each(|line| scan.read(line));
        if let Some(VideoMetadata { frames, fps, duration, size }) = scan.finish() {
            prop_assert!(frames > 0 && size.0 > 0 && size.1 > 0);
            prop_assert!((fps * duration / frames as f64 - 1.0).abs() < 1e-9);
        }
    }
}

//! How many frames a video has, and how large and how long they are.
//!
//! The packets are counted without being decoded. Headers will not do: a browser's recording states
//! no length, and a trimmed MP4 counts frames that are not shown.

use std::io::BufRead;

use mlxcel_base::Result;
use mlxcel_image::pixels::Size;

use super::ffmpeg::{self, MAX_PIXELS};
use super::file::Video;
use crate::expansion::Limits;

const MAX_HOURS: f64 = 2.0;
/// More than the longest video has at 60 frames a second.
const MAX_FRAMES: usize = 500_000;
const ENTRIES: &str =
    "packet=pts,dts,duration,flags:stream=width,height,time_base:stream_side_data=rotation";

/// What a family chooses its frames by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VideoMetadata {
    /// The number of frames, which is at least one.
    pub frames: usize,
    /// The average number of frames a second.
    pub fps: f64,
    /// The length in seconds.
    pub duration: f64,
    /// The size of a frame, upright.
    pub size: Size,
}

impl VideoMetadata {
    /// When the frame with this index is shown, in seconds.
    pub fn timestamp(&self, frame: usize) -> f64 {
        frame as f64 / self.fps
    }

    pub(super) fn probe(video: &Video, limits: Limits) -> Result<Self> {
        let arguments = ["-select_streams", "V:0", "-show_entries", ENTRIES, "-of", "default=nw=1"];
        let mut scan = Scan::default();
        // Handing lines from one thread to another singly would take longer than the scan.
        let lines = |output: &mut dyn BufRead| {
            let lines = Vec::from_iter(output.lines().map_while(|line| line.ok()).take(4096));
            (!lines.is_empty()).then_some(lines)
        };
        ffmpeg::run("ffprobe", &arguments, video, limits, lines, |lines: Vec<String>| {
            lines.iter().for_each(|line| scan.read(line));
            if scan.frames > MAX_FRAMES {
                return Err(video.refuse(format!("has more than the limit of {MAX_FRAMES} frames")));
            }
            Ok(())
        })?;
        let metadata = scan.finish().ok_or_else(|| video.refuse("has no frames of video"))?;
        if metadata.duration > MAX_HOURS * 3600.0 {
            return Err(video.refuse(format!("is longer than the limit of {MAX_HOURS} hours")));
        }
        if u64::from(metadata.size.0) * u64::from(metadata.size.1) > MAX_PIXELS {
            return Err(ffmpeg::too_large(video));
        }
        Ok(metadata)
    }
}

/// What ffprobe's lines have said so far. Times are in units of `time_base` seconds.
#[derive(Default)]
pub(super) struct Scan {
    packet: Packet,
    frames: usize,
    start: Option<i64>,
    /// When the last frame is shown, and for how long.
    last: Option<(i64, i64)>,
    size: Size,
    time_base: Option<[u32; 2]>,
    is_on_its_side: bool,
}

#[derive(Default)]
struct Packet {
    time: Option<i64>,
    duration: i64,
}

impl Scan {
    pub fn read(&mut self, line: &str) {
        let (key, value) = line.split_once('=').unwrap_or_default();
        match key {
            // An AVI has only the second of these.
            "pts" | "dts" => self.packet.time = self.packet.time.or(value.parse().ok()),
            "duration" => self.packet.duration = value.parse().unwrap_or(0),
            // The flags end a packet. One with `D` is decoded, but not shown.
            "flags" => {
                let packet = std::mem::take(&mut self.packet);
                if !value.contains('D') {
                    self.count(packet);
                }
            }
            "width" => self.size.0 = value.parse().unwrap_or(0),
            "height" => self.size.1 = value.parse().unwrap_or(0),
            "time_base" => {
                let (seconds, units) = value.split_once('/').unwrap_or_default();
                self.time_base = seconds.parse().ok().zip(units.parse().ok()).map(Into::into);
            }
            "rotation" => {
                self.is_on_its_side =
                    value.parse().is_ok_and(|angle: i32| angle.rem_euclid(180) == 90);
            }
            _ => {}
        }
    }

    fn count(&mut self, Packet { time, duration }: Packet) {
        self.frames += 1;
        // An MPEG file gives a time to only some packets.
        let following = self.last.map(|(time, duration)| time.saturating_add(duration));
        let time = time.or(following).unwrap_or(0);
        self.start = Some(self.start.map_or(time, |start| start.min(time)));
        self.last = self.last.max(Some((time, duration)));
    }

    /// `None` unless there are frames, and they have a size and a unit of time.
    pub fn finish(self) -> Option<VideoMetadata> {
        let Self { frames, size: (width, height), .. } = self;
        let (last, duration) = self.last.filter(|_| width > 0 && height > 0)?;
        let [seconds, units] = self.time_base.filter(|base| !base.contains(&0))?.map(f64::from);
        let before_last = last.abs_diff(self.start?) as f64;
        // A browser's recording states no durations, so its last frame gets the average.
        let of_last =
            if duration > 0 { duration as f64 } else { before_last / (frames - 1).max(1) as f64 };
        let length = (before_last + of_last).max(1.0) * seconds;
        Some(VideoMetadata {
            frames,
            fps: frames as f64 * units / length,
            duration: length / units,
            size: if self.is_on_its_side { (height, width) } else { (width, height) },
        })
    }
}

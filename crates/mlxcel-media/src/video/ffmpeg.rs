//! Runs `ffmpeg` or `ffprobe` on a video's bytes.
//!
//! The program reads its standard input, and may use no protocol that opens a file or an address. Its
//! `cache` protocol makes that input seekable, which an MP4 with its index at the end needs.

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use mlxcel_base::{Error, ErrorKind, Result};

use super::file::Video;
use crate::expansion::Limits;

/// The most pixels of a frame, which is a little more than 8K has.
pub(super) const MAX_PIXELS: u64 = 36_000_000;
/// The demuxers of files that hold all their data. Playlists and scripts are left out.
const DEMUXERS: &str = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif";
const FORMATS: &str = "an MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg or GIF video";
const INSTALL: &str =
    "install ffmpeg 5.1 or later, as with `brew install ffmpeg` or `apt install ffmpeg`";
/// How often a request is asked whether it is still wanted, while the program is silent.
const POLL: Duration = Duration::from_millis(50);
/// ffmpeg's exit status after a signal that it caught.
const INTERRUPTED: i32 = 255;
const MAX_COMPLAINT_CHARS: usize = 200;

/// A process that ends when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Runs `program` with `arguments` after those for its input. `read` cuts its output into items, and
/// gives `None` at the end. `take` gets each item, on this thread.
pub(super) fn run<T: Send + 'static>(
    program: &str,
    arguments: &[&str],
    video: &Video,
    limits: Limits,
    mut read: impl FnMut(&mut dyn BufRead) -> Option<T> + Send + 'static,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    limits.check_wanted()?;
    let mut running = Running(start(program, arguments)?);
    let _watchdog = Running(
        watch(&running.0)
            .map_err(|error| Error::new(ErrorKind::Io, format!("cannot run /bin/sh: {error}")))?,
    );
    let Child { stdin, stdout, stderr, .. } = &mut running.0;
    let (Some(mut stdin), Some(stdout), Some(stderr)) =
        (stdin.take(), stdout.take(), stderr.take())
    else {
        unreachable!("all three are piped");
    };
    // Each thread ends when the process does, since its pipe then closes.
    let mut bytes = video.reader();
    thread::spawn(move || io::copy(&mut bytes, &mut stdin));
    let complaint = thread::spawn(move || first_complaint(stderr));
    let (sender, items) = mpsc::sync_channel(1);
    thread::spawn(move || {
        let mut stdout = BufReader::new(stdout);
        std::iter::from_fn(|| read(&mut stdout)).try_for_each(|item| sender.send(item))
    });
    loop {
        limits.check_wanted()?;
        match items.recv_timeout(POLL) {
            Ok(item) => take(item)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let status = running.0.wait().map_err(|error| cannot_run(program, error))?;
    match (status.code(), complaint.join().unwrap_or_default()) {
        (Some(0), None) => Ok(()),
        (None | Some(INTERRUPTED), _) => {
            Err(video.refuse(format!("was not decoded, since {program} was ended by a signal")))
        }
        (_, Some(complaint)) => Err(explain(&complaint, video)),
        (Some(code), None) => Err(video.refuse(format!("made {program} fail with status {code}"))),
    }
}

fn start(program: &str, arguments: &[&str]) -> Result<Child> {
    let mut command = Command::new(program);
    // With `repeat`, no line stands for earlier ones, so each can be judged alone.
    command.args(["-loglevel", "repeat+error", "-max_pixels", &MAX_PIXELS.to_string()]);
    command.args(["-protocol_whitelist", "cache,pipe", "-format_whitelist", DEMUXERS]);
    if program == "ffmpeg" {
        // New filters, after a change of the frames' size, would count the frames from zero again.
        command.args(["-nostdin", "-xerror", "-reinit_filter", "0"]);
    }
    command.args(["-read_ahead_limit", "-1", "-i", "cache:pipe:0"]).args(arguments);
    command.env_remove("FFREPORT").env("AV_LOG_FORCE_NOCOLOR", "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().map_err(|error| cannot_run(program, error))
}

/// Starts a shell that ends `child` if this process dies first, as by a signal. Nothing is dropped then,
/// and ffmpeg would go on until it next wrote a frame.
fn watch(child: &Child) -> io::Result<Child> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"read -r _; kill -9 "$1""#, "sh", &child.id().to_string()]);
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

fn cannot_run(program: &str, error: io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::NotFound => {
            format!("video needs {program}, which is not on the PATH; {INSTALL}")
        }
        _ => format!("cannot run {program}: {error}"),
    };
    Error::new(ErrorKind::Unsupported, message)
}

/// The first error that the program prints, without the name and the address of its source. All else
/// is read and dropped, so that the program never waits for the pipe.
fn first_complaint(stderr: impl Read) -> Option<String> {
    let mut stderr = BufReader::new(stderr);
    let lines = (&mut stderr).split(b'\n').map_while(io::Result::ok);
    let mut lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
    // The cache reports that a pipe cannot tell its length, which demuxers do without.
    let line = lines.find(|line| !line.contains("Inner protocol failed to seekback"));
    _ = io::copy(&mut stderr, &mut io::sink());
    let line = line?;
    let sourced = line.strip_prefix('[').and_then(|_| line.rsplit_once("] "));
    let message = sourced.map_or(line.as_str(), |(_, message)| message);
    Some(message.chars().filter(|c| !c.is_control()).take(MAX_COMPLAINT_CHARS).collect())
}

fn explain(complaint: &str, video: &Video) -> Error {
    let has = |words| complaint.contains(words);
    if has("Unrecognized option") {
        Error::new(ErrorKind::Unsupported, format!("this ffmpeg is too old; {INSTALL}"))
    } else if has("not on whitelist") || has("m3u8") || has("cache:pipe:0: Invalid data") {
        video.refuse(format!("is not {FORMATS}"))
    } else if has("exceeds specified max pixel count") {
        too_large(video)
    } else if has("Decoder (codec") || has("no decoder found") {
        video.refuse(format!("has a codec that this ffmpeg cannot decode ({complaint})"))
    } else if has("temporary file") || has("Write in cache failed") {
        Error::new(ErrorKind::Io, format!("ffmpeg cannot copy a video to /tmp: {complaint}"))
    } else {
        video.refuse(format!("is damaged: {complaint}"))
    }
}

pub(super) fn too_large(video: &Video) -> Error {
    video.refuse(format!("has frames of more than {} megapixels", MAX_PIXELS / 1_000_000))
}

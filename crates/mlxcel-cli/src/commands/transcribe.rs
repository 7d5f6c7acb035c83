//! `mlxcel transcribe`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use mlxcel::{
    Recording, Segment, SubtitleFormat, Subtitles, TranscribeOptions, Transcriber, Transcript,
};
use serde::Serialize;

use crate::args::EngineArgs;
use crate::terminal;
use crate::terminal::progress::{self, Bar};

const DEFAULT_BATCH_SIZE: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// The part of the progress bar that each recording fills.
const BAR_UNITS: f64 = 10_000.0;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Audio or video files, after the model unless --model or MLXCEL_MODEL names it; - is stdin
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// The language that is spoken, such as `de` or `German` [default: detected]
    #[arg(long)]
    language: Option<String>,

    /// Write in English, whatever is spoken
    #[arg(long)]
    translate: bool,

    /// Text that shows a style, or the spelling of names
    #[arg(long, value_name = "TEXT", alias = "initial-prompt", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Time each word, and not only each segment
    #[arg(long)]
    word_timestamps: bool,

    /// From 0, which takes the likeliest words, to 1
    #[arg(long, alias = "temp", default_value_t = 0.0)]
    temperature: f32,

    /// What to write
    #[arg(long, value_enum, default_value = "txt", alias = "output-format")]
    format: Format,

    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,

    /// Write each transcript to a new file in this folder, named after its recording
    #[arg(short, long, value_name = "FOLDER")]
    output_dir: Option<PathBuf>,

    /// The most recordings that are transcribed at once
    #[arg(long, value_name = "N", default_value_t = DEFAULT_BATCH_SIZE)]
    batch_size: NonZeroUsize,

    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// A line for each segment
    Txt,
    /// SubRip subtitles
    Srt,
    /// WebVTT subtitles
    Vtt,
    /// A line of JSON for each recording
    Json,
}

/// One recording, and where its transcript goes.
struct Job {
    path: PathBuf,
    /// Set for a pipe, which can be read only once. A file is opened when its turn comes.
    piped: Option<Recording>,
    /// `None` for stdout.
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report<'a> {
    file: &'a str,
    #[serde(flatten)]
    transcript: &'a Transcript,
}

pub fn run(mut args: Args) -> Result<()> {
    let model = args.engine.model_mut();
    if args.files.len() > 1
        && (args.files[0].is_dir() || model.sources().is_empty() && !args.files[0].exists())
    {
        model.set(Some(args.files.remove(0)))?;
    }
    model.source_or_suggest("openai/whisper-base (290 MB) or openai/whisper-large-v3-turbo")?;
    ensure!(
        args.engine.prefill_step_size().is_none(),
        "--prefill-step-size does not apply to transcription"
    );
    let format = if args.json { Format::Json } else { args.format };
    let jobs = plan(&args.files, args.output_dir.as_deref(), format)?;
    let mut options = TranscribeOptions::default();
    (options.language, options.translate) = (args.language, args.translate);
    (options.prompt, options.temperature) = (args.prompt, args.temperature);
    options.word_timestamps = args.word_timestamps;
    let loader = args.engine.loader()?.batch_size(args.batch_size);
    let transcriber = progress::during("loading the model", || loader.load_transcriber())?;
    transcriber.check(&options)?;

    let bar = progress::of_work("transcribing", (jobs.len() as f64 * BAR_UNITS) as u64);
    let (queue, waiting) = flume::unbounded();
    let texts = Vec::from_iter(jobs.iter().map(|job| {
        let (print, text) = flume::unbounded();
        _ = queue.send((job, print));
        text
    }));
    drop(queue);
    let work = || {
        for (job, print) in waiting.iter() {
            let show = |text| print.send(Ok(text)).ok().context("the output is closed");
            if let Err(error) = job.run(&transcriber, &options, format, &bar, show) {
                _ = print.send(Err(error));
            }
        }
    };
    thread::scope(|scope| {
        (0..jobs.len().min(args.batch_size.get())).for_each(|_| _ = scope.spawn(work));
        let printed = print_in_order(&jobs, texts, format);
        waiting.drain();
        printed
    })
}

/// Checks every recording's header, and every output's name, before any work is done.
fn plan(paths: &[PathBuf], folder: Option<&Path>, format: Format) -> Result<Vec<Job>> {
    ensure!(
        paths.len() == 1 || folder.is_some() || matches!(format, Format::Txt | Format::Json),
        "the subtitles of several recordings need a file each; pass --output-dir"
    );
    let extension = format.to_possible_value().expect("no format is hidden");
    let mut outputs = HashSet::new();
    let job = |path: &PathBuf| {
        let source = if path == "-" { Path::new("/dev/stdin") } else { path };
        let recording = Recording::open(source)?;
        let name = source.file_name().unwrap_or_default();
        let output = folder.map(|folder| folder.join(name).with_extension(extension.get_name()));
        if let Some(output) = &output {
            let shown = output.display();
            ensure!(!output.exists(), "{shown} exists already; remove it, or name another folder");
            ensure!(
                outputs.insert(output.clone()),
                "two of the recordings would be written to {shown}"
            );
        }
        let piped = (path == "-" || !path.is_file()).then_some(recording);
        Ok(Job { path: path.clone(), piped, output })
    };
    let jobs = paths.iter().map(job).collect::<Result<_>>()?;
    if let Some(folder) = folder {
        fs::create_dir_all(folder).map_err(|error| mlxcel::Error::writing(folder, error))?;
    }
    Ok(jobs)
}

/// Prints each job's text as it comes. A recording that fails does not stop the others.
fn print_in_order(
    jobs: &[Job],
    texts: Vec<flume::Receiver<Result<String>>>,
    format: Format,
) -> Result<()> {
    let mut failures = 0;
    for (index, (job, text)) in jobs.iter().zip(texts).enumerate() {
        if jobs.len() > 1 && format == Format::Txt && job.output.is_none() {
            terminal::print_line(format_args!(
                "{}==> {} <==",
                if index > 0 { "\n" } else { "" },
                job.path.display()
            ))?;
        }
        for piece in text {
            match piece {
                Ok(piece) => terminal::print(&piece)?,
                Err(error) if jobs.len() == 1 => return Err(error),
                Err(error) => {
                    failures += 1;
                    terminal::note(format_args!("error: {error:#}"));
                }
            }
        }
    }
    if failures > 0 {
        bail!("{failures} of {} recordings were not transcribed", jobs.len());
    }
    Ok(())
}

impl Job {
    /// Transcribes the recording. Its text goes to `show` as it comes, or else to its file at the end.
    fn run(
        &self,
        transcriber: &Transcriber,
        options: &TranscribeOptions,
        format: Format,
        bar: &Bar,
        show: impl Fn(String) -> Result<()>,
    ) -> Result<()> {
        let recording = self.piped.clone().map_or_else(|| Recording::open(&self.path), Ok)?;
        let mut transcription = transcriber.start(&recording, options)?;
        let (mut subtitles, start) = match format {
            Format::Srt => Some(Subtitles::start(SubtitleFormat::Srt)),
            Format::Vtt => Some(Subtitles::start(SubtitleFormat::Vtt)),
            Format::Txt | Format::Json => None,
        }
        .unzip();
        let (mut text, mut filled) = (start.unwrap_or_default().to_owned(), 0);
        while let Some(segments) = transcription.advance()? {
            for segment in segments.iter().filter(|_| format != Format::Json) {
                text += &subtitles
                    .as_mut()
                    .map_or_else(|| lines(segment), |subtitles| subtitles.cues(segment));
            }
            show(if self.output.is_none() { std::mem::take(&mut text) } else { String::new() })?;
            let done =
                (transcription.position() / transcription.transcript().duration * BAR_UNITS) as u64;
            bar.advance_by(done - std::mem::replace(&mut filled, done));
        }
        if format == Format::Json {
            let report = Report {
                file: &self.path.to_string_lossy(),
                transcript: transcription.transcript(),
            };
            text = serde_json::to_string(&report)? + "\n";
        }
        let Some(output) = &self.output else { return show(text) };
        let written = File::create_new(output).and_then(|mut file| file.write_all(text.as_bytes()));
        Ok(written.map_err(|error| mlxcel::Error::writing(output, error))?)
    }
}

/// A segment's line, or else a line with the times of each of its words.
fn lines(segment: &Segment) -> String {
    match &segment.words {
        None => format!("{}\n", segment.text.trim()),
        Some(words) => words
            .iter()
            .map(|word| format!("{:.2}\t{:.2}\t{}\n", word.start, word.end, word.word))
            .collect(),
    }
}

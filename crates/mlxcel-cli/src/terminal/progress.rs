//! Shows that work goes on. Nothing appears unless stderr is a terminal.

use std::fmt::Write;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressState, ProgressStyle};
use mlxcel::tools::CalibrationStage;
use mlxcel::{Answer, Download};
use parking_lot::Mutex;

use super::escape::escape_controls;

const TICK: Duration = Duration::from_millis(200);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A progress bar or a spinner, which leaves the screen when it is dropped.
pub struct Bar(ProgressBar);

impl Bar {
    fn new(length: Option<u64>, style: ProgressStyle) -> Self {
        let bar = BARS
            .add(length.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style));
        if !BARS.is_hidden() {
            bar.enable_steady_tick(TICK);
        }
        Self(bar)
    }

    pub fn advance(&self) {
        self.advance_by(1);
    }

    pub fn advance_by(&self, units: u64) {
        self.0.inc(units);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        BARS.remove(&self.0);
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

pub fn is_shown() -> bool {
    !BARS.is_hidden()
}

/// Takes the bars off the screen while `print` runs.
pub fn suspend<T>(print: impl FnOnce() -> T) -> T {
    if is_shown() { BARS.suspend(print) } else { print() }
}

/// Shows a spinner while `work` runs.
pub fn during<T>(activity: &str, work: impl FnOnce() -> T) -> T {
    let _bar = Bar::new(None, style(&format!("{{spinner}} {activity} {{elapsed}}")));
    work()
}

/// Shows how far the prefill has come. Images are encoded during the prefill, so this covers them too.
pub fn of_prompt(answer: &Answer) -> Bar {
    let total = answer.prompt().token_ids.len();
    let answer = answer.canceller();
    let stage = move |_: &ProgressState, text: &mut dyn Write| {
        _ = match answer.prefilled_tokens() {
            done if done < total => write!(text, "reading the prompt: {done}/{total} tokens"),
            _ => write!(text, "answering"),
        };
    };
    Bar::new(None, style("{spinner} {stage} {elapsed}").with_key("stage", stage))
}

/// Shows the share that is done of work that has so many `units`.
pub fn of_work(activity: &str, units: u64) -> Bar {
    Bar::new(Some(units), style(&format!("{activity} {{wide_bar}} {{percent}}% {{eta}}")))
}

pub fn of_requests(total: Option<usize>) -> Bar {
    match total {
        Some(total) => Bar::new(Some(total as u64), style("{wide_bar} {pos}/{len} requests {eta}")),
        None => Bar::new(None, style("{spinner} {pos} requests {elapsed}")),
    }
}

/// An observer that shows a bar for each stage of a calibration. Those take minutes, so a log gets a
/// line for each instead.
pub fn of_calibration() -> impl Fn(CalibrationStage, usize, usize) + Send + Sync {
    let current = Mutex::new(None);
    move |stage, done, total| {
        let activity = match stage {
            CalibrationStage::Writing => "writing the calibration text",
            CalibrationStage::Trials => "finding the layers that need bits",
            CalibrationStage::Rounding => "calibrating the layers",
            CalibrationStage::Comparing => "comparing with the original",
        };
        let mut current = current.lock();
        let Bar(bar) = current.get_or_insert_with(|| {
            if !is_shown() {
                _ = std::io::Write::write_all(
                    &mut std::io::stderr(),
                    format!("{activity}\n").as_bytes(),
                );
            }
            of_work(activity, total as u64)
        });
        bar.set_position(done as u64);
        current.take_if(|_| done == total);
    }
}

/// A download observer that shows a bar for each large file.
pub fn of_downloads() -> impl Fn(Download) + Send + Sync {
    const SMALL_FILE: u64 = 1 << 20;
    const TEMPLATE: &str =
        "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
    let current = Mutex::new(None);
    move |download| {
        let mut current = current.lock();
        if download.total < SMALL_FILE || download.done >= download.total {
            *current = None;
            return;
        }
        let Bar(bar) = current.get_or_insert_with(|| {
            let bar = Bar::new(Some(download.total), style(TEMPLATE));
            bar.0.set_message(escape_controls(download.file).into_owned());
            // Bytes from an earlier, interrupted download must not count towards the speed.
            bar.0.set_position(download.done);
            bar.0.reset_eta();
            bar
        });
        bar.set_position(download.done);
    }
}

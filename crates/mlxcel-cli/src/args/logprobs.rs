//! The flag that says what a generated token's log-probability is of.

use clap::ValueEnum;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum LogprobsMode {
    /// The model's own distribution
    #[default]
    Raw,
    /// The one that is drawn from, after penalties, filters and temperature
    Processed,
}

impl From<LogprobsMode> for mlxcel::LogprobsMode {
    fn from(mode: LogprobsMode) -> Self {
        match mode {
            LogprobsMode::Raw => Self::Raw,
            LogprobsMode::Processed => Self::Processed,
        }
    }
}

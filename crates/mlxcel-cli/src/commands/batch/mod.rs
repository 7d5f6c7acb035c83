//! `mlxcel generate --batch`: JSON Lines in and out.

mod request;
mod run;

pub use run::run;

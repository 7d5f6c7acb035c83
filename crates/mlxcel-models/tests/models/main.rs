//! Every family against the properties that the engine relies on.

mod families;
mod generate;
mod llama3_tests;
mod own_family;
mod support;

//! Every family against the properties that the engine relies on.

mod caches;
mod families;
mod generation;
mod llama3_tests;
mod loading;
mod support;

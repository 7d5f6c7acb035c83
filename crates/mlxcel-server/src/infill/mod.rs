//! `POST /infill`, as llama.cpp's server defines it for editors.

mod fills;
mod limits;
mod route;

pub(crate) use route::infill;

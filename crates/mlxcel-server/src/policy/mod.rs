//! The routes by which a trainer hands over a new policy, as vLLM and prime-rl name them.

mod routes;

pub(crate) use routes::routes;

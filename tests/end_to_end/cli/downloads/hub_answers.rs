//! Rate limits, and the redirects of mirrors.

use std::time::Duration;

use crate::support::hub_mock::{Fault, Hub, Redirect, files_of};
use crate::support::*;

#[test]
fn a_rate_limit_is_waited_out_however_short_the_time_outs_are() {
    let hub = Hub::serving(files_of("llama"));
    hub.plan("config.json", [Fault::Limits(r#""api";r=7;t=900, "resolvers";r=0;t=3"#)]);
    hub.mlxcel("inspect test/model").env("HF_HUB_DOWNLOAD_TIMEOUT", "1").stdout_text();
    let [first, second] = &hub.gets_of("config.json")[..] else { panic!("not two requests") };
    assert!(second.time - first.time >= Duration::from_secs(3));
}

#[test]
fn a_limit_that_does_not_lift_ends_in_an_error() {
    for (header, message, requests) in [
        (r#""resolvers";r=0;t=86400"#, "try again in 86401 s", 1),
        (r#""resolvers";r=0;t=18446744073709551615"#, "status 429", 1),
        (r#""resolvers";r=0;t=0"#, "status 429", 6),
    ] {
        let hub = Hub::serving(files_of("llama"));
        hub.plan("config.json", [Fault::Limits(header); 100]);
        let output = hub.mlxcel("inspect test/model").output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && notes.contains(message), "{notes}");
        assert_eq!(hub.gets_of("config.json").len(), requests);
    }
}

#[test]
fn a_redirect_need_not_state_the_size() {
    let expected = mlxcel("generate -p hello -n 4", checkpoint("llama")).stdout_text();
    for redirect in [Redirect::WithoutSize, Redirect::WithPlainTag] {
        let hub = Hub::serving(files_of("llama"));
        hub.state().redirect = redirect;
        let faults = [Fault::Cuts { states_length: true }, Fault::Garbles];
        hub.plan("model.safetensors", faults);
        assert_eq!(hub.mlxcel("generate test/model hello -n 4").stdout_text(), expected);
    }
}

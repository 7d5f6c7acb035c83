//! Which web pages may call: the server's own, and none that reaches it by DNS rebinding.

use serde_json::json;

use crate::support::http::*;
use crate::support::*;

/// The statuses of a page's GET, which has no `Origin`, and of its POST, when it is at `host`.
fn statuses(server: &Server, host: &str, more: &str) -> [u16; 3] {
    let headers = format!("Host: {host}\r\n{more}");
    let post = format!("{headers}Origin: http://{host}\r\n");
    let request = json!({"prompt": "a", "max_tokens": 1}).to_string();
    [("GET /", &headers, ""), ("GET /status", &headers, ""), (TEXT, &post, &request)]
        .map(|(route, headers, body)| Reply::read(server.open(route, headers, body)).status)
}

#[test]
fn the_page_works_only_under_a_name_that_the_server_was_meant_to_have() {
    let server = Server::start(&mut mlxcel("serve --allow-host Chat.example", checkpoint("llama")));
    for host in [
        &server.address,
        "localhost:1",
        "LOCALHOST",
        "[::1]:1",
        "a.localhost",
        "chat.example:1",
        "host.docker.internal:1",
    ] {
        assert_eq!(statuses(&server, host, ""), [200; 3], "{host}");
    }
    for host in [
        "rebound.example:1",
        "localhost.example",
        "127.0.0.1.example",
        "notlocalhost",
        "a.chat.example",
        "other.local",
        "",
    ] {
        assert_eq!(statuses(&server, host, ""), [403; 3], "{host}");
    }
    let send = |route, headers| Reply::read(server.open(route, headers, r#"{"prompt": "a"}"#));
    for route in ["GET /v1/models", "GET /metrics"] {
        send(route, "Host: rebound.example\r\n").fails(403, "--allow-host");
    }
    // No browser sends a POST without an `Origin`.
    for route in [TEXT, "GET /health"] {
        assert_eq!(send(route, "Host: proxy.example\r\n").status, 200);
    }
    assert_eq!(send(TEXT, "Host: chat.example\r\nOrigin: https://chat.example\r\n").status, 200);
    for headers in [
        "Host: localhost:1\r\nOrigin: http://localhost:2\r\n",
        "Host: localhost:1\r\nOrigin: null\r\n",
        "Host: localhost:1\r\nOrigin: http://rebound.example\r\n",
    ] {
        send(TEXT, headers).fails(403, "--allow-origin");
    }
    mlxcel("serve --allow-host http://a:1", checkpoint("llama")).fails(2, "no scheme and no port");
}

#[test]
fn with_a_key_only_the_pages_files_are_open() {
    let server = Server::start(&mut mlxcel("serve --api-key secret", checkpoint("llama")));
    let key = "Authorization: Bearer secret\r\n";
    assert_eq!(statuses(&server, "localhost", ""), [200, 401, 401]);
    assert_eq!(statuses(&server, "localhost", key), [200; 3]);
    assert_eq!(statuses(&server, "proxy.example", ""), [403, 401, 403]);
    assert_eq!(statuses(&server, "proxy.example", key), [403, 200, 403]);
}

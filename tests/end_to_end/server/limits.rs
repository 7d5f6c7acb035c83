//! What the binary does about the limits of its machine.

use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use crate::support::http::*;
use crate::support::*;

#[test]
fn the_server_takes_more_clients_than_its_shell_allows_open_files() {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -Sn 32; exec "$@""#, "sh", env!("CARGO_BIN_EXE_mlxcel")]);
    let server = Server::start(command.args(["serve", "--model"]).arg(checkpoint("llama")));
    let _idle: Vec<_> = (0..48).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    let connection = server.open("GET /health", "", "");
    connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(Reply::read(connection).status, 200);
}

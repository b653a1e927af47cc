//! Ctrl-C in the middle of a long run.

use std::io::{BufRead, BufReader, Read};

use serde_json::Value;

use crate::pair::{Ending, Server, signal, udp};

/// Interrupts one side once the client has printed its first line of progress.
fn interrupted(command: &str, options: &str, at_server: bool) {
    let device = udp();
    let server = Server::start(&format!("{command} -d {device} --json"));
    let arguments = format!("{command} -d {device} --json --progress -D 100 -s 64,128 {options}");
    let mut client = server.client(&arguments).spawn().unwrap();
    let (mut stderr, mut errors) = (BufReader::new(client.stderr.take().unwrap()), String::new());
    stderr.read_line(&mut errors).unwrap();
    assert!(errors.contains(if command == "bw" { "Gbit/s" } else { "round trips, µs: p50" }), "{errors}");
    signal(if at_server { &server.child } else { &client }, "INT");
    stderr.read_to_string(&mut errors).unwrap();

    let endings = [Ending { errors, ..client.wait_with_output().unwrap().into() }, server.end()];
    let [client, server] = endings.map(|ending| {
        ending.failed(1, "interrupted");
        serde_json::from_str::<Value>(&ending.output).unwrap()
    });
    let [result] = &client["results"].as_array().unwrap()[..] else { panic!("{client}") };
    assert!((1.0..100.0).contains(&result["seconds"].as_f64().unwrap()), "{result}");
    assert!(result["messages"].as_u64() > Some(0) && result["messages"] == server["results"][0]["messages"]);
    assert!(client["interrupted"] == true && server["interrupted"] == true);
}

#[test]
fn bw_prints_what_it_has() {
    interrupted("bw", "", false);
    interrupted("bw", "-b -e", true);
}

#[test]
fn lat_prints_what_it_has() {
    interrupted("lat", "--rate 50 -e", false);
    interrupted("lat", "", true);
}

#[test]
fn the_client_prints_what_it_has_even_if_the_server_hangs() {
    for command in ["lat", "bw"] {
        let device = udp();
        let server = Server::start(&format!("{command} -d {device}"));
        let mut client =
            server.client(&format!("{command} -d {device} --json --progress -D 100 -e")).spawn().unwrap();
        BufReader::new(client.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        signal(&server.child, "STOP");
        signal(&client, "INT");
        let client = Ending::from(client.wait_with_output().unwrap());
        signal(&server.child, "KILL");
        server.end();
        let result = &serde_json::from_str::<Value>(&client.output).unwrap()["results"][0];
        assert!(client.status == Some(1) && result["messages"].as_u64() > Some(0), "{client:?}");
        assert!(result["server"].is_null(), "{result}");
    }
}

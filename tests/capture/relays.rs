//! The kernel tells which requests one selected process makes of another.

use std::net::Ipv4Addr;

use serde_json::json;
use tokenprobe_tests::puppet::{Order, ReadCall};
use tokenprobe_tests::{Agent, free_port};

use crate::scene::*;

in_both_modes!(hop_on_a_pooled_connection_gives_its_counts, chosen_port_takes_in_its_own_hops_and_no_others);

/// Both ends of the connection from a relay to its inner server.
struct Hop {
    outgoing: i32,
    accepted: i32,
}

/// The inner server reads a request that the relay wrote, and answers with counts.
fn answer_hop(inner: &mut Server, hop: &Hop, tokens: usize) -> usize {
    let usage = event(&json!({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": tokens}}).to_string());
    let reply = [STREAM_HEAD, &token("a"), &usage, &done(), LAST_CHUNK].concat();
    inner.read_by(ReadCall::Read, 1, hop.accepted, ask("inner").len());
    inner.write(hop.accepted, &reply).unwrap();
    reply.len()
}

fn hop_on_a_pooled_connection_gives_its_counts(mode: &str) {
    let (mut relay, mut inner) = (Server::start(), Server::start());
    let outgoing = relay.puppet.order(&Order::Connect { address: inner.address });
    let hop = Hop { outgoing, accepted: inner.accept_next() };
    let agent = Agent::start(["--capture", mode, "--pid", &relay.puppet.pid(), "--pid", &inner.puppet.pid()]);

    for (model, tokens) in [("first", 5), ("second", 6)] {
        let outer = relay.connect();
        relay.receive(&outer, ask(model));
        let request = ask("inner");
        let (head, rest) = request.split_at(20);
        relay.write(hop.outgoing, head).unwrap();
        relay.write(hop.outgoing, rest).unwrap();
        let reply = answer_hop(&mut inner, &hop, tokens);
        relay.read_by(ReadCall::Read, 1, hop.outgoing, reply);
        // Somebody else's request to the inner server is its own.
        inner.serve(&format!("direct {model}"), 1);
        relay.send(&outer, &whole_reply(1));

        let request = assert_reported(&agent, model, "ok", 1);
        assert_eq!((&request["input_tokens"], &request["output_tokens"]), (&json!(11), &json!(tokens)));
    }
    let mut models = models(&agent);
    models.sort();
    assert_eq!(models, ["direct first", "direct second", "first", "second"]);
    assert_nothing_lost(&agent);
}

/// One process plays both parts, on two ports.
fn chosen_port_takes_in_its_own_hops_and_no_others(mode: &str) {
    let mut relay = Server::start();
    let agent = Agent::start(["--capture", mode, "--port", &relay.address.port().to_string()]);
    let outer = relay.connect();
    relay.receive(&outer, ask("outer"));

    let mut inner = Server::listen(relay.puppet, (Ipv4Addr::LOCALHOST, free_port()).into(), 128);
    inner.serve("stranger", 1);
    let outgoing = inner.puppet.order(&Order::Connect { address: inner.address });
    let hop = Hop { outgoing, accepted: inner.accept_next() };
    inner.write(hop.outgoing, &ask("inner")).unwrap();
    let reply = answer_hop(&mut inner, &hop, 5);
    inner.send(&outer, &whole_reply(1));

    assert_eq!(assert_reported(&agent, "outer", "ok", 1)["output_tokens"], 5);
    assert_eq!(copied_bytes(&agent), ask("outer").len() + ask("inner").len() + reply + whole_reply(1).len());
    assert_eq!(models(&agent), ["outer"]);
}

//! The load that every real server is put under: on each route, eight clients at once, three of which hang up.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokenprobe_tests::api::Api;
use tokenprobe_tests::client::{Call, Posted, Reply};
use tokenprobe_tests::programs::Server;
use tokenprobe_tests::programs::llama::{MODEL, SLOTS, SUBJECTS};
use tokenprobe_tests::{Agent, eventually};

use crate::errors;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Client {
    Streams,
    AwaitsWholeReply,
    LeavesMidStream,
    LeavesBeforeWholeReply,
}

/// The last one is not among them: it waits until these are done, and leaves.
const CLIENTS: [Client; SLOTS - 1] = {
    use Client::*;
    [Streams, LeavesMidStream, Streams, AwaitsWholeReply, Streams, LeavesMidStream, Streams]
};
/// Far more tokens than any client waits for.
const ENDLESS: usize = 1000;

/// Each slot has a prompt and an answer of a length of its own, so that counts cannot be swapped unnoticed.
pub(crate) fn story(api: Api, slot: usize, stream: bool) -> Value {
    api.request(&prompt(slot), 10 + slot, stream)
}

fn prompt(slot: usize) -> String {
    format!("Write a {}long story about {}.", "very ".repeat(2 * slot), SUBJECTS[slot])
}

/// Checks that each request has one record, with the right outcome, the server's counts and the client's times.
pub(crate) fn assert_every_request_is_reported_once(server: &Server, agent: Agent, apis: &[Api]) {
    let replies: Vec<_> = apis.iter().flat_map(|&api| send(server.port, api).unwrap()).collect();
    let (mut ttft_errors, mut gap_errors, mut finished, mut output_tokens) = (Vec::new(), Vec::new(), 0, 0);
    for (api, client, reply) in &replies {
        let what = format!("the record of a client that {client:?} on {}", api.route());
        let request = &eventually(&what, || reply.find_in(&agent.requests()).ok().cloned());
        assert_agrees(request, *api, *client, reply);
        let error =
            |figure: &Value, client: Duration| Duration::from_secs_f64(figure.as_f64().unwrap()).abs_diff(client);
        if matches!(client, Client::Streams | Client::LeavesMidStream) {
            ttft_errors.push(error(&request["ttft_s"], reply.ttft().unwrap()));
        }
        if *client == Client::Streams {
            gap_errors.push(error(&request["tbt_s"]["max"], reply.gaps().max().unwrap()));
        }
        if matches!(client, Client::Streams | Client::AwaitsWholeReply) {
            finished += 1;
            output_tokens += reply.output_tokens.unwrap();
        }
    }

    let aborted = replies.len() - finished;
    let counted = |labels: &[&str]| agent.metric("tokenprobe_requests_total", labels).map(|count| count as usize);
    assert_eq!((counted(&[]), counted(&[r#"outcome="aborted""#])), (Some(replies.len()), Some(aborted)));
    // Stopping reports whatever is still open, such as an inner hop that was taken for a request.
    assert_eq!(agent.stop().requests.len(), replies.len());

    let routes = apis.len();
    println!("\n{routes} routes: {finished} answers of {output_tokens} tokens, every count equal; {aborted} aborts");
    errors::assert_small("TTFT", ttft_errors);
    errors::assert_small("longest gap", gap_errors);
}

fn send(port: u16, api: Api) -> Result<Vec<(Api, Client, Reply)>> {
    let run = |slot, client| match client {
        Client::LeavesMidStream => {
            let mut call = Call::send(port, api.route(), &[], &api.request(&prompt(slot), ENDLESS, true))?;
            call.wait_for_tokens(3 + slot)?;
            Ok(call.abort())
        }
        _ => Call::send(port, api.route(), &[], &story(api, slot, client == Client::Streams))?.finish(),
    };
    let last = Posted::send(port, api.route(), &[], &api.request(&prompt(SLOTS - 1), ENDLESS, false))?;
    let mut replies = thread::scope(|scope| {
        let start = |(slot, client)| scope.spawn(move || Ok((api, client, run(slot, client)?)));
        let clients: Vec<_> = CLIENTS.into_iter().enumerate().map(start).collect();
        clients.into_iter().map(|client| client.join().expect("a client does not panic")).collect::<Result<Vec<_>>>()
    })?;
    replies.push((api, Client::LeavesBeforeWholeReply, last.abort()));
    Ok(replies)
}

fn assert_agrees(request: &Value, api: Api, client: Client, reply: &Reply) {
    let both = format!("\nagent: {request}\nclient that {client:?}: {reply:?}");
    assert_eq!((&request["route"], &request["model"]), (&api.route().into(), &MODEL.into()), "{both}");
    assert_eq!(request["streamed"], matches!(client, Client::Streams | Client::LeavesMidStream), "{both}");
    match client {
        Client::Streams | Client::AwaitsWholeReply => {
            assert_eq!(request["outcome"], "ok", "{both}");
            assert_eq!(request["input_tokens"], reply.input_tokens.expect(&both), "{both}");
            assert_eq!(request["output_tokens"], reply.output_tokens.expect(&both), "{both}");
            assert_eq!(request["output_tokens_source"], "reported", "{both}");
        }
        Client::LeavesMidStream | Client::LeavesBeforeWholeReply => assert_eq!(request["outcome"], "aborted", "{both}"),
    }
    let (events, seen) = (request["token_events"].as_u64().unwrap_or(0) as usize, reply.token_times.len());
    match client {
        Client::Streams => assert_eq!(events, seen, "{both}"),
        // The server may have written more before it noticed.
        Client::LeavesMidStream => assert!(events >= seen, "{both}"),
        _ => assert!(request["ttft_s"].is_null(), "{both}"),
    }
}

//! Which requests give a record, under which route, and which connections are muted.

use tokenprobe_analysis::event::{Operation, Outcome};

use crate::bodies::Bodies;
use crate::captures::play;
use crate::probe::{Probe, millis};
use crate::traffic::*;

#[test]
fn every_capture_is_the_same_under_a_prefix_and_with_a_query() {
    for (name, mut bodies) in Bodies::all().filter(|(name, _)| name != "tgi-written/root") {
        bodies.request_head = bodies.request_head.replacen(" /", " /team/a/", 1).replacen(" HTTP/", "?v=1/x HTTP/", 1);
        assert_eq!(bodies.play(usize::MAX).requests, play(&name).requests, "{name}");
    }
}

#[test]
fn an_api_of_its_own_is_generic_and_its_path_is_not_exported() {
    for (name, route, operation) in [
        ("generic-written/events", "generic", Operation::Generic),
        ("generic-written/lines", "/generate", Operation::TextCompletion),
    ] {
        let probe = play(name);
        let request = probe.request();
        assert_eq!((&*request.head.route, request.head.operation), (route, operation));
        assert_eq!((request.series.provider.as_deref(), request.streamed), (Some("generic"), true));
    }
}

#[test]
fn a_known_api_on_an_unknown_path_is_read_as_itself() {
    for (name, mut bodies) in Bodies::all() {
        let known = play(&name).requests.pop().filter(|it| it.streamed && it.token_events > 0);
        let needs_its_path =
            ["triton-written/generate", "ollama-runner/", "tabby-"].iter().any(|it| name.starts_with(it));
        let Some(known) = known.filter(|_| !needs_its_path) else { continue };
        bodies.request_head = bodies.request_head.replacen(" HTTP/", "-x HTTP/", 1);
        let probe = bodies.play(usize::MAX);
        let request = probe.request();
        assert_eq!((&*request.head.route, &request.series.provider), ("generic", &known.series.provider), "{name}");
        assert_eq!(
            (request.outcome, request.ttft, request.input_tokens),
            (known.outcome, known.ttft, known.input_tokens)
        );
    }
}

#[test]
fn a_client_that_leaves_a_generic_stream_is_an_abort() {
    let mut probe = Probe::new();
    probe.read(post("/own", r#"{"model":"m"}"#)).at(5).write(STREAM_HEAD).at(10).event("a").at(15).close();
    let request = probe.request();
    assert_eq!(
        (request.outcome, millis(request.ttft), request.series.model()),
        (Outcome::Aborted, Some(10.0), Some("m"))
    );
}

#[test]
fn another_program_s_reply_on_a_shared_path_is_ok_and_has_no_invented_token() {
    for (path, body, media_type, reply) in [
        ("/api/chat", r#"{"messages":[{}]}"#, "application/json", "{\n\"answer\": \"a\"\n}"),
        ("/generate", r#"{"prompt":"a","stream":true}"#, "text/plain", "Once upon a time"),
    ] {
        let mut probe = Probe::new();
        probe.read(post(path, body)).write(STREAM_HEAD.replace("text/event-stream", media_type));
        let request = probe.write(chunk(reply)).write(LAST_CHUNK).request();
        assert_eq!((request.outcome, request.ttft, request.output_tokens), (Outcome::Ok, None, None), "{path}");
    }
}

#[test]
fn an_unknown_post_stays_audible_until_its_response_shows_that_it_is_no_stream() {
    for reply in [response(200, REPLY), STREAM_HEAD.replace("200", "404") + LAST_CHUNK] {
        let mut probe = Probe::new();
        assert!(probe.read(post("/own", ASK_STREAM)).mutes.is_empty());
        assert_eq!(probe.write(reply).mutes.len(), 1);
        assert_eq!((&probe.events, &probe.faults), (&vec![], &vec![]));
        probe.assert_next_request_is_right();
    }
    assert_eq!(Probe::new().read(post("/own", "{}")).close().events, []);
}

#[test]
fn posts_that_give_no_record_leave_room_for_those_that_do() {
    let (mut probe, request, reply) = (Probe::new(), post("/own", ""), response(204, ""));
    (0..50_001).for_each(|_| _ = probe.read(&request).write(&reply));
    probe.assert_next_request_is_right();
    assert_eq!(probe.faults, []);
}

#[test]
fn routes_that_run_no_model_and_uploads_are_muted_at_once_even_if_they_stream() {
    let posts = ["/api/pull", "/a/api/push?x", "/api/blobs/sha256:1", "/mcp/"].map(|path| post(path, ASK_STREAM));
    for request in posts.into_iter().chain([post_head("/own", "Content-Type: application/zip\r\n", 1 << 30)]) {
        let mut probe = Probe::new();
        assert_eq!(probe.read(&request).mutes.len(), 1, "{request}");
        assert_eq!(probe.write(LINES_HEAD).write(chunk("{}\n")).write(LAST_CHUNK).events, []);
    }
}

#[test]
fn ollama_s_loading_and_unloading_give_no_record() {
    for body in [r#"{"model":"m","prompt":""}"#, r#"{"model":"m","messages":[ ],"keep_alive":0}"#, r#"{"prompt":null}"#]
    {
        let mut probe = Probe::new();
        probe.read(post("/api/generate", body)).write(response(200, r#"{"done":true,"done_reason":"load"}"#));
        assert_eq!((&probe.events, probe.mutes.len()), (&vec![], 1), "{body}");
    }
}

#[test]
fn a_prompted_request_on_a_shared_path_is_told_before_its_response() {
    let mut probe = Probe::new();
    assert!(!probe.read(post("/generate", r#"{"text":"a"}"#)).is_idle());
    assert_eq!(probe.at(50).close().request().outcome, Outcome::Aborted);
}

#[test]
fn settings_are_found_after_a_long_prompt_of_any_shape() {
    for prompt in [format!("[{}1]", "1,".repeat(500_000)), format!(r#"[{}"a"]"#, r#""a\"],","#.repeat(100_000))] {
        let mut probe = Probe::new();
        probe.read(post("/generate", &format!(r#"{{"input_ids":{prompt},"model":"m","text":"\\"}}"#)));
        assert_eq!(probe.write(response(500, "")).request().series.model(), Some("m"));
    }
}

#[test]
fn triton_s_model_is_in_its_path_and_not_in_its_route() {
    let long = "m".repeat(1000);
    let mut probe = Probe::new();
    probe.read(post(&format!("/a/v2/models/{long}/versions/3/generate?key=1"), "{}")).write(response(400, ""));
    let request = probe.request();
    assert_eq!((&*request.head.route, request.series.model()), ("/v2/models/{model}/generate", Some(&long[..256])));
}

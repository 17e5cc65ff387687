//! What each dialect hands to a tokenizer.

use serde_json::{Value, json};
use tokenprobe_analysis::Pid;
use tokenprobe_analysis::tap::{Prompt, Text, TextFilter};

use crate::captures::calls;
use crate::compression::compress;
use crate::probe::Probe;
use crate::traffic::*;

pub(crate) struct Everything;

impl TextFilter for Everything {
    fn wants_server(&self, _: Pid) -> bool {
        true
    }

    fn wants_model(&self, _: Pid, _: Option<&str>) -> bool {
        true
    }
}

fn tapped(name: &str) -> Probe {
    let mut probe = Probe::tapped(Everything);
    calls(name).iter().for_each(|call| call.play(&mut probe, call.data.as_bytes()));
    probe
}

/// A chat request as its JSON, and any other prompt as a list of its texts.
fn prompt(probe: &Probe) -> Option<Value> {
    let [Text::Request(api, body), ..] = &*probe.texts else { panic!("{:?}", probe.texts) };
    api.read_prompt(body).map(|prompt| match prompt {
        Prompt::Chat(request) => serde_json::from_str(&request).unwrap(),
        Prompt::Texts { texts, .. } => json!(texts),
        Prompt::Ids(count) => json!(count),
    })
}

#[test]
fn each_stream_s_text_is_handed_over_once() {
    let village = "Once upon a time, in a small village nestled between rolling hills and a sparkling";
    for (name, text) in [
        ("llama-server/native_abort", ", I was a young"),
        ("ollama/native_abort", "Once upon a time,"),
        ("ollama-runner/native_abort", "Once upon a time,"),
        ("vllm/messages_stream", village),
        ("vllm/responses_stream", village),
        ("tgi-written/generate_stream", "Once upon a time, there was a small light"),
        ("triton-written/generate_stream_abort", "Once upon a"),
        ("generic-written/lines", "<lost>"),
        // Every event has the server's count.
        ("sglang/native_generate_stream", ""),
    ] {
        let probe = tapped(name);
        let pieces = probe.texts.iter().map(|text| match text {
            Text::Output { text, .. } => text,
            Text::Lost => "<lost>",
            _ => "",
        });
        assert_eq!(pieces.collect::<String>(), text, "{name}");
    }
}

#[test]
fn each_prompt_is_handed_over_unless_the_server_builds_it_in_its_own_way() {
    let chat = json!({"messages": [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]});
    for (name, expected) in [
        ("llama-server/native_abort", Some(json!(["Once upon a time"]))),
        ("sglang/native_generate_stream", Some(json!(["Once upon a time"]))),
        ("tgi-written/generate_stream", Some(json!(["Tell a story."]))),
        ("triton-written/generate_stream", Some(json!(["Tell a story."]))),
        ("vllm/messages_stream", Some(chat.clone())),
        ("vllm/responses_stream", Some(chat)),
        ("llama-server/native_infill_refused", None),
        ("ollama/native_abort", None),
        ("tabby-written/completions", None),
    ] {
        assert_eq!(prompt(&tapped(name)), expected, "{name}");
    }
}

#[test]
fn a_message_becomes_a_chat_only_if_it_is_all_text() {
    let of = |body: Value| prompt(Probe::tapped(Everything).read(post("/v1/messages", &body.to_string())));
    let turn = |part: Value| json!([{"role": "user", "content": [part]}]);
    let text = turn(json!({"type": "text", "text": "a"}));
    assert_eq!(
        of(json!({"system": "s", "messages": text})),
        Some(json!({"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]}))
    );
    assert_eq!(of(json!({"messages": text, "tools": [{"name": "f"}]})), None);
    assert_eq!(of(json!({"messages": turn(json!({"type": "image"}))})), None);
}

#[test]
fn a_compressed_prompt_is_handed_over_inflated() {
    let body = compress("gzip", [br#"{"prompt":"a"}"#.as_slice()]).concat();
    let mut probe = Probe::tapped(Everything);
    probe.read(post_head("/v1/completions", "Content-Encoding: gzip\r\n", body.len())).read(body);
    assert_eq!(prompt(&probe), Some(json!(["a"])));
}

#[test]
fn no_text_leaves_of_a_request_that_gives_no_record() {
    assert!(tapped("ollama/native_load_only").texts.is_empty());
    assert!(Probe::tapped(Everything).read(post("/login", ASK_STREAM)).write(response(200, REPLY)).texts.is_empty());
}

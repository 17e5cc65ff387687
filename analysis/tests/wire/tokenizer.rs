//! What the wire hands to a tokenizer, and what the tracker makes of a tokenizer's counts.

use tokenprobe_analysis::Pid;
use tokenprobe_analysis::event::Counting;
use tokenprobe_analysis::report::{Count, CountSource};
use tokenprobe_analysis::tap::{Prompt, Text, TextFilter};

use crate::probe::{Probe, millis};
use crate::traffic::*;

/// Wants one model of the server with this PID.
struct Wants(u32, &'static str);

impl TextFilter for Wants {
    fn wants_server(&self, pid: Pid) -> bool {
        pid.0 == self.0
    }

    fn wants_model(&self, _: Pid, model: Option<&str>) -> bool {
        model == Some(self.1)
    }
}

fn tapped() -> Probe {
    Probe::tapped(Wants(42, "m"))
}

fn output(probe: &Probe) -> String {
    let pieces = probe.texts.iter().filter_map(|text| match text {
        Text::Output { text, .. } => Some(text.as_str()),
        Text::Lost => Some("<lost>"),
        Text::Request(..) | Text::CountsPromised | Text::Reply(..) => None,
    });
    pieces.collect()
}

fn prompt(route: &str, body: &str) -> Option<Prompt> {
    match tapped().read(post(route, body)).texts.as_slice() {
        [Text::Request(api, bytes), ..] => api.read_prompt(bytes),
        texts => panic!("{texts:?}"),
    }
}

fn tokenized(tokens: u64) -> Option<Count> {
    Some(Count { tokens, source: CountSource::Tokenizer })
}

/// Three events 30 ms apart, of which the tokenizer has yet to tell.
fn counting(data: &str) -> Probe {
    let mut probe = Probe::streaming();
    probe.count(Counting::Began).at(100).event(data).at(130).event(data).at(160).event(data);
    probe
}

fn gaps(probe: &Probe) -> Vec<(Option<f64>, u32)> {
    probe.gaps.iter().map(|&(gap, tokens)| (millis(gap), tokens)).collect()
}

#[test]
fn no_text_is_copied_where_no_tokenizer_applies() {
    for mut probe in [Probe::new(), Probe::tapped(Wants(7, "m"))] {
        probe.ask_stream(ASK_STREAM).event(TOKEN).done().read(post(CHAT, ASK_STREAM)).write(response(200, REPLY));
        assert_eq!((probe.requests.len(), probe.texts.len()), (2, 0));
    }
    let mut other_model = Probe::tapped(Wants(42, "other"));
    other_model.ask_stream(ASK_STREAM).event(TOKEN).done();
    assert!(matches!(other_model.texts.as_slice(), [Text::Request(..)]));
}

#[test]
fn reasoning_answer_and_tool_call_are_handed_over_once_and_unescaped() {
    let mut probe = tapped();
    probe.ask_stream(ASK_STREAM).event(delta(r#""role":"assistant","content":"""#));
    probe.event(delta(r#""reasoning":"Hm\n","reasoning_content":"Hm\n""#)).event(delta(r#""content":"\ud83d\ude00""#));
    probe.event(delta(r#""tool_calls":[{"id":"x","function":{"name":"f","arguments":"{\"a\""}}]"#)).done();
    assert_eq!(output(&probe), "Hm\n😀f{\"a\"");
    assert_eq!(format!("{:?}", probe.texts[1]), "Text(..)");
}

#[test]
fn text_that_was_cut_from_a_huge_event_is_told_as_lost() {
    for character in ["a", "é", r"\ud83d\ude00"] {
        let mut probe = tapped();
        probe.ask_stream(ASK_STREAM).event(delta(&format!(r#""content":"{}""#, character.repeat(20_000))));
        assert_eq!(output(&probe), "<lost>");
    }
}

#[test]
fn a_whole_reply_gives_the_text_of_every_choice() {
    let reply = r#"{"choices":[{"message":{"reasoning":"r","content":"a"}},{"text":"b"}]}"#;
    let mut probe = tapped();
    let [_, Text::Reply(api, bytes)] = &probe.read(post(CHAT, ASK_STREAM)).write(response(200, reply)).texts[..] else {
        panic!("no reply was handed over")
    };
    assert_eq!(api.read_reply_texts(bytes).unwrap(), ["r", "a", "b"]);
}

#[test]
fn counts_are_promised_unless_a_stream_is_asked_for_without_usage() {
    for (members, expected) in [
        (r#""stream":true"#, false),
        (r#""stream":true,"stream_options":{"include_usage":false}"#, false),
        (r#""stream":true,"stream_options":{"include_usage":true}"#, true),
        (r#""stream":false"#, true),
    ] {
        let mut probe = tapped();
        probe.read(post(CHAT, &format!(r#"{{"model":"m",{members}}}"#)));
        assert_eq!(matches!(probe.texts.last(), Some(Text::CountsPromised)), expected, "{members}");
    }
}

#[test]
fn a_prompt_is_messages_texts_or_ids() {
    let completion = |members: &str| prompt("/v1/completions", &format!("{{{members}}}"));
    assert!(matches!(prompt(CHAT, r#"{"messages":[{}]}"#), Some(Prompt::Chat(_))));
    assert!(matches!(completion(r#""prompt":"a""#), Some(Prompt::Texts { texts, .. }) if texts == ["a"]));
    assert!(matches!(completion(r#""prompt":["a","b"]"#), Some(Prompt::Texts { texts, .. }) if texts == ["a", "b"]));
    assert!(matches!(completion(r#""prompt":[1,2,3]"#), Some(Prompt::Ids(3))));
    assert!(matches!(completion(r#""prompt":[[1,2],[3,4]]"#), Some(Prompt::Ids(4))));
    assert!(completion(r#""prompt":"a","suffix":"b""#).is_none());
}

#[test]
fn gaps_wait_for_the_tokenizer_and_are_shared_among_its_tokens() {
    let mut probe = counting(TOKEN);
    assert_eq!((probe.ttfts.len(), probe.gaps.len()), (1, 0));
    probe.count(Counting::Input(12)).count(Counting::Events { choice: 0, tokens: vec![1, 3] });
    assert_eq!(gaps(&probe), [(Some(30.0), 3)]);
    assert_eq!(probe.live_output_tokens(), 1 + 3 + 1);
    probe.at(170).event(FINISH).count(Counting::Events { choice: 0, tokens: vec![3] }).count(Counting::Output(8));

    let request = probe.done().request();
    assert_eq!((request.input_tokens, request.output_tokens), (tokenized(12), tokenized(8)));
    let tbt = request.tbt.unwrap();
    assert_eq!((tbt.source, tbt.count, millis(tbt.max)), (CountSource::Tokenizer, 6, Some(10.0)));
    // The eighth token is the end of sequence, at the finish event.
    assert_eq!(millis(request.tpot), Some(10.0));
}

#[test]
fn a_reported_count_wins_over_the_tokenizers() {
    let mut probe = counting(TOKEN);
    probe.event(FINISH).event(usage(20, 9)).count(Counting::Events { choice: 0, tokens: vec![1, 3, 3] });
    let request = probe.count(Counting::Input(12)).count(Counting::Output(8)).done().request();
    assert_eq!((request.input_tokens, request.output_tokens), (reported(20), reported(9)));
    assert_eq!(request.tbt.unwrap().source, CountSource::Tokenizer);
}

#[test]
fn counts_that_never_come_leave_the_estimate_and_lose_no_gap() {
    for abandons in [true, false] {
        let mut probe = counting(TOKEN);
        probe.count(Counting::Events { choice: 0, tokens: vec![1, 3] });
        if abandons {
            assert_eq!(probe.count(Counting::Abandoned).gaps.len(), 2);
        }
        let request = probe.event(FINISH).done().request();
        assert_eq!((request.output_tokens, request.tbt.unwrap().source), (estimated(3), CountSource::Events));
        assert_eq!(gaps(&probe), [(Some(30.0), 3), (Some(30.0), 1)]);
    }
}

#[test]
fn a_tool_call_that_a_tokenizer_counted_has_no_tpot() {
    let mut probe = counting(&delta(r#""tool_calls":[{"function":{"arguments":"a"}}]"#));
    probe.count(Counting::Events { choice: 0, tokens: vec![2, 2, 2] }).count(Counting::Output(6));
    let request = probe.event(FINISH).done().request();
    assert_eq!((request.output_tokens, request.tpot), (tokenized(6), None));
}

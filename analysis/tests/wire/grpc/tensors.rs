//! Settings, counts and text, in every encoding.

use tokenprobe_analysis::event::{Operation, Parameters};
use tokenprobe_analysis::tap::{Prompt, Text};

use super::messages::*;
use super::streaming;
use crate::compression::{CODINGS, compress};
use crate::dialect_texts::Everything;
use crate::http2::peers::*;
use crate::http2::{figures, play};
use crate::probe::Probe;
use crate::traffic::reported;

#[test]
fn vllms_tensors_give_the_same_record_raw_or_typed_compressed_or_not_and_however_split() {
    for (is_typed, coding) in [(false, None), (true, None)].into_iter().chain(CODINGS.map(|it| (false, Some(it)))) {
        let sent = |message: Message| match coding {
            Some(coding) => data(1, prefixed(true, &compress(coding, [&*message.encoded()]).concat())),
            None => message.on(1),
        };
        let request = Message::blank("a", false, is_typed).texts("image", &["?"]).texts("text_input", &["hunter2"]);
        let request = request.flag("stream", true).texts("sampling_parameters", &[r#"{"n":2,"max_tokens":4}"#]);
        let tokens = |counts, reason| {
            let response = Message::blank("a", true, is_typed).texts("text_output", &["a", "b"]);
            let response = response.texts("finish_reason", &[reason; 2]).numbers("num_input_tokens", &[300]);
            sent(response.numbers("num_output_tokens", counts))
        };
        let steps =
            [(0, true, sent(request)), (10, false, tokens(&[1, 1], "None")), (40, false, tokens(&[3, 3], "length"))];
        for longest in [usize::MAX, 1, 2, 3, 11] {
            let (mut probe, _) = streaming();
            play(&mut probe, &steps, longest);
            let (request, case) = (probe.request(), (is_typed, coding, longest));
            assert_eq!(figures(request), ("ok", Some(8), [10.0, 10.0, 40.0].map(Some)), "{case:?}");
            assert_eq!((request.input_tokens, request.output_tokens), (reported(300), reported(8)), "{case:?}");
            assert_eq!((request.parameters.max_tokens, request.parameters.choices), (Some(4), Some(2)), "{case:?}");
        }
    }
}

#[test]
fn tensorrt_llms_token_ids_are_counted_by_their_shape() {
    for is_typed in [false, true] {
        let (mut probe, mut peers) = streaming();
        let request = Message::blank("a", false, is_typed).numbers("input_ids", &[7; 5000]).flag("streaming", true);
        probe.read(request.numbers("request_output_len", &[9]).fraction("temperature", 0.7).on(1));
        for (at, ids) in [(10, vec![5]), (40, vec![6, 7, 8])] {
            probe.at(at).write(Message::blank("a", true, is_typed).numbers("output_ids", &ids).on(1));
        }
        let request = probe.write(peers.trailers(1, "0")).request();
        assert_eq!((request.input_tokens, request.output_tokens), (reported(5000), reported(4)));
        let asked =
            Parameters { stream: Some(true), max_tokens: Some(9), temperature: Some(0.7), ..Default::default() };
        assert_eq!(request.parameters, Parameters { model: Some("m".into()), ..asked });
    }
}

#[test]
fn reply_that_is_not_streamed_has_no_ttft_and_counts_every_choice() {
    let (mut probe, _) = streaming();
    let choice = |id, index| {
        Message::token(id, id == "a").numbers("sequence_index", &[index]).numbers("num_output_tokens", &[9])
    };
    probe.read(Message::request("a").on(1));
    probe.read(Message::request("b").flag("stream", false).numbers("num_return_sequences", &[2]).on(1));
    probe.at(50).write(choice("a", 0).on(1)).write(choice("b", 0).on(1)).at(60).write(choice("b", 1).on(1));
    assert_eq!(
        probe.figures(),
        [("ok", Some(9), [None, None, Some(50.0)]), ("ok", Some(18), [None, None, Some(60.0)])]
    );
}

#[test]
fn model_with_tensors_of_its_own_is_timed_response_by_response() {
    let (mut probe, mut peers) = streaming();
    probe.read(Message::blank("a", false, false).fraction("audio", 0.5).on(1));
    for at in [10, 30] {
        probe.at(at).write(Message::response("a").numbers("phoneme", &[1]).on(1));
    }
    let request = probe.write(peers.trailers(1, "0")).request();
    assert_eq!((figures(request), request.head.operation), (super::RIGHT, Operation::Generic));
}

#[test]
fn tokenizer_gets_the_prompt_and_the_output() {
    let (mut probe, prompt) = (Probe::tapped(Everything), "é\"".repeat(20_000));
    probe.shake_hands().read(Peers::default().post_head(1, STREAM_INFER));
    probe.read(Message::blank("a", false, false).texts("text_input", &[&prompt]).flag("stream", true).on(1));
    let [Text::Request(api, body), Text::Output { choice: 0, text }] =
        &*probe.write(Message::token("a", true).on(1)).texts
    else {
        panic!("{:?}", probe.texts)
    };
    assert!(matches!(api.read_prompt(body), Some(Prompt::Texts { texts, .. }) if texts == [prompt]));
    assert_eq!(text, "hunter2");
}

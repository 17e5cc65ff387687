//! What a request asks for. The APIs differ here only in their names for the same few settings, and on a shared route
//! the request is read before its dialect is known, so one reader knows all the names.

use serde::Deserialize;

use super::json::{Member, parse_object};
use crate::event::Parameters;
use crate::wire::answer::MAX_NAME;
use crate::wire::framing::Members;

#[derive(Default)]
pub(in crate::wire) struct Question {
    pub(in crate::wire) parameters: Parameters,
    /// Whether it gives the model anything to work on. Ollama loads and unloads models by requests that do not.
    pub(in crate::wire) has_prompt: bool,
    pub(in crate::wire) asks_for_usage: bool,
}

impl Question {
    #[rustfmt::skip]
    pub(in crate::wire) const MEMBERS: Members = &[
        "model", "stream", "stream_options", "include_usage", "n", "n_cmpl", "temperature", "top_p",
        "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict",
        "options", "Options", "parameters", "sampling_params", "sampling_parameters",
        "messages?", "prompt?", "Prompt?", "text?", "input?", "inputs?", "input_ids?", "input_embeds?", "token_ids?",
        "input_prefix?", "input_suffix?", "images?",
        "response_format", "output_config", "output_format", "format", "type",
        "grammar?", "Grammar?", "json_schema?", "regex?", "ebnf?", "structural_tag?", "structured_outputs",
        "guided_json?", "guided_regex?", "guided_choice?", "guided_grammar?",
    ];

    /// Absent for a body that is not a JSON object.
    pub(in crate::wire) fn read(json: &[u8]) -> Option<Self> {
        let top: Settings = parse_object(json).ok()?;
        let groups = [top.options, top.runner_options, top.parameters, top.sampling_params, top.sampling_parameters];
        let group: Settings = groups.into_iter().find_map(Member::object).unwrap_or_default();
        let finite = |number: &f64| number.is_finite();
        // Ollama's runner always streams.
        let stream = top.stream.scalar().or(group.stream.scalar()).or(top.runner_prompt.is_present().then_some(true));
        let parameters = Parameters {
            model: top.model.name(MAX_NAME),
            stream,
            max_tokens: top.max_tokens().or(group.max_tokens()),
            choices: top.n_cmpl.scalar().or(top.n.scalar()).or(group.n.scalar()),
            temperature: top.temperature.scalar().or(group.temperature.scalar()).filter(finite),
            top_p: top.top_p.scalar().or(group.top_p.scalar()).filter(finite),
            structured_output: top.is_structured() || group.is_structured(),
        };
        let options: Settings = top.stream_options.object().unwrap_or_default();
        Some(Self {
            parameters,
            has_prompt: top.has_prompt(),
            asks_for_usage: options.include_usage.scalar() == Some(true),
        })
    }
}

/// A request, or the group in it that holds its sampling settings.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Settings<'a> {
    model: Member<'a>,
    stream: Member<'a>,
    stream_options: Member<'a>,
    include_usage: Member<'a>,
    n: Member<'a>,
    n_cmpl: Member<'a>,
    temperature: Member<'a>,
    top_p: Member<'a>,

    max_tokens: Member<'a>,
    max_completion_tokens: Member<'a>,
    max_output_tokens: Member<'a>,
    max_new_tokens: Member<'a>,
    n_predict: Member<'a>,
    num_predict: Member<'a>,

    options: Member<'a>,
    #[serde(rename = "Options")]
    runner_options: Member<'a>,
    parameters: Member<'a>,
    sampling_params: Member<'a>,
    sampling_parameters: Member<'a>,

    messages: Member<'a>,
    prompt: Member<'a>,
    #[serde(rename = "Prompt")]
    runner_prompt: Member<'a>,
    /// SGLang's prompt, and in the Responses API the holder of a `format`.
    text: Member<'a>,
    input: Member<'a>,
    inputs: Member<'a>,
    input_ids: Member<'a>,
    input_embeds: Member<'a>,
    token_ids: Member<'a>,
    input_prefix: Member<'a>,
    input_suffix: Member<'a>,
    images: Member<'a>,

    response_format: Member<'a>,
    output_config: Member<'a>,
    output_format: Member<'a>,
    /// Ollama's: `"json"`, or a schema.
    format: Member<'a>,
    grammar: Member<'a>,
    #[serde(rename = "Grammar")]
    runner_grammar: Member<'a>,
    json_schema: Member<'a>,
    regex: Member<'a>,
    ebnf: Member<'a>,
    structural_tag: Member<'a>,
    structured_outputs: Member<'a>,
    guided_json: Member<'a>,
    guided_regex: Member<'a>,
    guided_choice: Member<'a>,
    guided_grammar: Member<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Format<'a> {
    #[serde(rename = "type")]
    kind: Member<'a>,
    format: Member<'a>,
}

impl Settings<'_> {
    /// A negative one means no limit, and is absent.
    fn max_tokens(&self) -> Option<u64> {
        let Self {
            max_completion_tokens, max_output_tokens, max_new_tokens, n_predict, num_predict, max_tokens, ..
        } = *self;
        [max_completion_tokens, max_output_tokens, max_new_tokens, n_predict, num_predict, max_tokens]
            .into_iter()
            .find_map(Member::scalar)
    }

    fn has_prompt(&self) -> bool {
        let Self { messages, prompt, runner_prompt, text, input, inputs, images, .. } = *self;
        let Self { input_ids, input_embeds, token_ids, input_prefix, input_suffix, .. } = *self;
        [messages, prompt, runner_prompt, text, input, inputs, images]
            .into_iter()
            .chain([input_ids, input_embeds, token_ids, input_prefix, input_suffix])
            .any(Member::is_given)
    }

    fn is_structured(&self) -> bool {
        let Self { grammar, runner_grammar, json_schema, regex, ebnf, structural_tag, structured_outputs, .. } = *self;
        let Self { guided_json, guided_regex, guided_choice, guided_grammar, .. } = *self;
        let mut constraints = [grammar, runner_grammar, json_schema, regex, ebnf, structural_tag, structured_outputs]
            .into_iter()
            .chain([guided_json, guided_regex, guided_choice, guided_grammar]);
        let held = [self.text, self.output_config].map(|it| it.object::<Format>().unwrap_or_default().format);
        let formats = [self.response_format, self.output_format].into_iter().chain(held);
        let mut kinds = formats.filter_map(|format| format.object::<Format>()?.kind.word());
        constraints.any(Member::is_given)
            || kinds.any(|kind| kind != "text")
            || self.format.is_object()
            || self.format.word() == Some("json")
    }
}

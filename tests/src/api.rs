//! How a client speaks each API that a real server here offers. It shares no code with the agent that it checks.

use serde_json::{Value, json};

use crate::programs::smollm2::MODEL;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    LlamaCompletion,
    OllamaChat,
    OllamaGenerate,
    SglangGenerate,
}

const ROUTES: [(Api, &str); 8] = [
    (Api::Chat, "/v1/chat/completions"),
    (Api::Completions, "/v1/completions"),
    (Api::Responses, "/v1/responses"),
    (Api::Messages, "/v1/messages"),
    (Api::LlamaCompletion, "/completion"),
    (Api::OllamaChat, "/api/chat"),
    (Api::OllamaGenerate, "/api/generate"),
    (Api::SglangGenerate, "/generate"),
];

impl Api {
    pub fn route(self) -> &'static str {
        ROUTES.iter().find(|(api, _)| *api == self).expect("each has a route").1
    }

    /// Any other path is taken for OpenAI's chat.
    pub(crate) fn at(path: &str) -> Self {
        ROUTES.iter().find(|(_, route)| path.split('?').next() == Some(route)).map_or(Self::Chat, |(api, _)| *api)
    }

    /// A request for the likeliest answer of at most `tokens`, with the server's counts.
    pub fn request(self, prompt: &str, tokens: usize, stream: bool) -> Value {
        let messages = json!([{"role": "user", "content": prompt}]);
        // These routes apply no chat template.
        let templated = format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n");
        let options = json!({"num_predict": tokens, "temperature": 0});
        let mut request = match self {
            Self::Chat | Self::Messages => json!({"messages": messages, "max_tokens": tokens, "temperature": 0}),
            Self::Completions => json!({"prompt": templated, "max_tokens": tokens, "temperature": 0}),
            Self::Responses => json!({"input": prompt, "max_output_tokens": tokens, "temperature": 0}),
            Self::LlamaCompletion => json!({"prompt": templated, "n_predict": tokens, "temperature": 0}),
            Self::OllamaChat => json!({"messages": messages, "options": options}),
            Self::OllamaGenerate => json!({"prompt": prompt, "options": options}),
            Self::SglangGenerate => {
                json!({"text": templated, "sampling_params": {"max_new_tokens": tokens, "temperature": 0}})
            }
        };
        request["model"] = MODEL.into();
        request["stream"] = stream.into();
        if stream && matches!(self, Self::Chat | Self::Completions) {
            request["stream_options"] = json!({"include_usage": true});
        }
        request
    }

    /// What an event, or a reply that is not streamed, adds to the text so far.
    pub(crate) fn new_text<'a>(self, event: &'a Value, so_far: &str) -> Option<&'a str> {
        let places: &[&str] = match self {
            Self::Chat | Self::Completions => {
                &["/choices/0/delta/content", "/choices/0/message/content", "/choices/0/text"]
            }
            Self::Responses => &["/delta", "/output/0/content/0/text"],
            Self::Messages => &["/delta/text", "/content/0/text"],
            Self::LlamaCompletion => &["/content"],
            Self::OllamaChat => &["/message/content"],
            Self::OllamaGenerate => &["/response"],
            Self::SglangGenerate => return event["text"].as_str()?.strip_prefix(so_far),
        };
        places.iter().find_map(|place| event.pointer(place)?.as_str())
    }

    /// The input and output tokens that an event states. The input includes cached tokens.
    pub(crate) fn counts(self, event: &Value) -> [Option<u64>; 2] {
        // The events that open and close a stream wrap a whole reply.
        let usage = |wrapper| &event.get(wrapper).unwrap_or(event)["usage"];
        let (counts, names) = match self {
            Self::Chat | Self::Completions => (&event["usage"], ["prompt_tokens", "completion_tokens"]),
            Self::Responses => (usage("response"), ["input_tokens", "output_tokens"]),
            Self::Messages => (usage("message"), ["input_tokens", "output_tokens"]),
            Self::LlamaCompletion => (event, ["tokens_evaluated", "tokens_predicted"]),
            Self::OllamaChat | Self::OllamaGenerate => (event, ["prompt_eval_count", "eval_count"]),
            Self::SglangGenerate => (&event["meta_info"], ["prompt_tokens", "completion_tokens"]),
        };
        let [input, output] = names.map(|name| counts[name].as_u64());
        [input.map(|input| input + counts["cache_read_input_tokens"].as_u64().unwrap_or(0)), output]
    }
}

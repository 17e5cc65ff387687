//! Which paths run a model, and which dialects are spoken on each.

use std::sync::{Arc, LazyLock};

use super::Dialect;
use super::anthropic::Anthropic;
use super::generic::Generic;
use super::llama_cpp::LlamaCpp;
use super::ollama::Ollama;
use super::ollama_runner::OllamaRunner;
use super::openai::OpenAi;
use super::responses::Responses;
use super::sglang::Sglang;
use super::tabby::Tabby;
use super::tgi::Tgi;
use super::triton::{self, Triton};
use crate::event::Operation::{self, Chat, Embeddings, TextCompletion};
use crate::wire::framing::Members;
use crate::wire::grpc::Method;
use crate::wire::provider::Provider;

type Dialects = &'static [&'static dyn Dialect];

/// For a path that does not say which API it serves.
const ANY: Dialects = &[&OpenAi, &Responses, &Anthropic, &Sglang, &Tgi, &LlamaCpp, &Ollama, &Generic];

/// The first that matches wins, so a path comes before any that is a suffix of it.
static ROUTES: LazyLock<[Route; 19]> = LazyLock::new(|| {
    [
        Route::new("/v1/chat/completions", Chat, &[&OpenAi]),
        Route { provider: Some(Provider::Tabby), ..Route::new("/v1beta/chat/completions", Chat, &[&OpenAi]).streams() },
        Route::new("/chat/completions", Chat, &[&OpenAi]),
        Route::new("/v1/completions", TextCompletion, &[&Tabby, &OpenAi]),
        Route::new("/v1/embeddings", Embeddings, &[&OpenAi]),
        Route::new("/v1/responses", Chat, &[&Responses]),
        Route::new("/v1/messages", Chat, &[&Anthropic]),
        // Other programs use these paths too, for other things.
        Route::prompted("/responses", Chat, &[&Responses, &Generic]),
        Route::prompted("/api/chat", Chat, &[&Ollama, &Generic]).streams().in_lines(),
        Route::prompted("/api/generate", TextCompletion, &[&Ollama, &Generic]).streams().in_lines(),
        Route::prompted("/api/embed", Embeddings, &[&Ollama, &Generic]),
        Route::prompted("/api/embeddings", Embeddings, &[&Ollama, &Generic]),
        Route::prompted("/completion", TextCompletion, &[&LlamaCpp, &OllamaRunner, &Generic]).in_lines(),
        Route::prompted("/completions", TextCompletion, &[&LlamaCpp, &OpenAi, &Generic]),
        Route::prompted("/infill", TextCompletion, &[&LlamaCpp, &Generic]),
        Route::prompted("/generate", TextCompletion, &[&Sglang, &Tgi, &OpenAi, &Generic]),
        Route::prompted("/generate_stream", TextCompletion, &[&Tgi, &Generic]).streams(),
        Route::prompted("/invocations", Operation::Generic, ANY),
        Route::prompted("/", Operation::Generic, ANY),
    ]
});

static TRITON: LazyLock<[Route; 2]> = LazyLock::new(|| {
    [
        Route::new("/v2/models/{model}/generate", TextCompletion, &[&Triton]),
        Route::new("/v2/models/{model}/generate_stream", TextCompletion, &[&Triton]).streams(),
    ]
});

/// Stands for every other path, none of which is exported.
static OTHER: LazyLock<Route> =
    LazyLock::new(|| Route { proof: Proof::Stream, ..Route::new("generic", Operation::Generic, ANY) });

/// Stands for a path that could not be seen, on an HTTP/2 connection that was joined midway.
static PATHLESS: LazyLock<Route> =
    LazyLock::new(|| Route { proof: Proof::Reply, ..Route::new("generic", Operation::Generic, ANY) });

static GRPC: LazyLock<[[Route; 2]; 2]> = LazyLock::new(|| {
    let routes =
        |method: Method| [TextCompletion, Operation::Generic].map(|it| Route::new(method.path(), it, &[&Triton]));
    Method::ALL.map(routes)
});

/// These run no model, though some answer with a stream and some take large uploads.
const NO_MODEL: [&str; 13] = [
    "/api/pull",
    "/api/push",
    "/api/create",
    "/api/copy",
    "/api/show",
    "/tokenize",
    "/detokenize",
    "/render",
    "/derender",
    "/count_tokens",
    "/v1/files",
    "/graphql",
    "/mcp",
];

pub(in crate::wire) struct Route {
    pub(in crate::wire) path: &'static str,
    pub(in crate::wire) operation: Operation,
    pub(in crate::wire) proof: Proof,
    /// The only server that has this path.
    pub(in crate::wire) provider: Option<Provider>,
    /// Unless the request says otherwise.
    pub(in crate::wire) streams: bool,
    /// Whether a stream that is not labelled as one is lines of JSON.
    pub(in crate::wire) in_lines: bool,
    /// What any of its dialects would read, since only the document tells which it is in.
    pub(in crate::wire) event_members: Vec<&'static str>,
    pub(in crate::wire) reply_members: Vec<&'static str>,
    pub(in crate::wire) dialects: Dialects,
}

/// What it takes for a request to count as inference. A reply that is streamed is always enough.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::wire) enum Proof {
    Path,
    Prompt,
    Stream,
    /// A prompt, without which not even a stream will do, and then a stream or a reply with token counts.
    Reply,
}

impl Route {
    pub(in crate::wire) fn always_counts(&self) -> bool {
        self.dialects.iter().all(|dialect| dialect.always_counts())
    }

    /// Matches under any path prefix, and with any query string. Also gives the model, if the path names it.
    pub(in crate::wire) fn find(method: &str, target: &str) -> Option<(&'static Self, Option<Arc<str>>)> {
        let path = target.split('?').next().filter(|_| method == "POST")?;
        if let Some((model, verb)) = triton::split_path(path)
            && let Some(route) = TRITON.iter().find(|route| route.path.rsplit('/').next() == Some(verb))
        {
            return Some((route, Some(model)));
        }
        let matches = |route: &&Self| if route.path == "/" { path == "/" } else { path.ends_with(route.path) };
        let runs_no_model =
            || path.contains("/api/blobs/") || NO_MODEL.iter().any(|it| path.trim_end_matches('/').ends_with(it));
        ROUTES.iter().find(matches).or_else(|| (!runs_no_model()).then_some(&*OTHER)).map(|route| (route, None))
    }

    pub(in crate::wire) fn pathless() -> &'static Self {
        &PATHLESS
    }

    pub(in crate::wire) fn grpc(path: &str, operation: Operation) -> &'static Self {
        GRPC.as_flattened().iter().find(|route| route.path == path && route.operation == operation).unwrap_or(&OTHER)
    }

    /// The dialect of a first event or a whole reply. The last takes what no other recognises.
    pub(in crate::wire) fn dialect_of(&self, json: &[u8]) -> &'static dyn Dialect {
        let (last, others) = self.dialects.split_last().expect("every route has a dialect");
        *others.iter().find(|dialect| dialect.recognises(json)).unwrap_or(last)
    }

    fn new(path: &'static str, operation: Operation, dialects: Dialects) -> Self {
        let of_all =
            |members: fn(&dyn Dialect) -> Members| dialects.iter().flat_map(|it| members(*it)).copied().collect();
        Self {
            path,
            operation,
            proof: Proof::Path,
            provider: None,
            streams: false,
            in_lines: false,
            event_members: of_all(|dialect| dialect.event_members()),
            reply_members: of_all(|dialect| dialect.reply_members()),
            dialects,
        }
    }

    fn prompted(path: &'static str, operation: Operation, dialects: Dialects) -> Self {
        Self { proof: Proof::Prompt, ..Self::new(path, operation, dialects) }
    }

    fn streams(self) -> Self {
        Self { streams: true, ..self }
    }

    fn in_lines(self) -> Self {
        Self { in_lines: true, ..self }
    }
}

//! What the command lines of vLLM, SGLang, TensorRT-LLM, TGI and Dynamo say of their tokenizers.

/// Where a word follows one of these and is no flag, it is the model.
const COMMANDS: [&str; 2] = ["serve", "trtllm-serve"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::tokenizer) struct ServerModel {
    /// A path, or an id on the Hugging Face hub.
    pub(in crate::tokenizer) name: String,
    pub(super) revision: Option<String>,
    pub(super) download_folder: Option<String>,
    pub(super) template: Option<String>,
    pub(super) template_arguments: Option<String>,
    /// Some models' prompts are made by code of their own.
    pub(super) mode: Option<String>,
}

impl ServerModel {
    pub(super) fn parse(words: &[String]) -> Option<Self> {
        let first_of = |flags: &[&str]| flags.iter().find_map(|flag| value_of(words, flag));
        let positional = || {
            let command = words.iter().rposition(|word| COMMANDS.contains(&word.rsplit('/').next().unwrap_or(word)))?;
            words.get(command + 1).filter(|word| !word.starts_with('-')).cloned()
        };
        let tokenizer = first_of(&["tokenizer", "tokenizer-path", "tokenizer-name"]);
        let name = tokenizer.or_else(|| first_of(&["model", "model-path", "model-id"])).or_else(positional)?;
        let model = Self {
            name,
            revision: first_of(&["tokenizer-revision", "revision"]),
            download_folder: first_of(&["download-dir", "huggingface-hub-cache"]),
            template: first_of(&["chat-template"]),
            template_arguments: first_of(&["default-chat-template-kwargs"]),
            mode: first_of(&["tokenizer-mode"]).filter(|mode| !["auto", "hf", "slow"].contains(&mode.as_str())),
        };
        // Such a file, which Ollama names by its digest, holds its own vocabulary. Its servers report their counts.
        let is_gguf = model.name.to_ascii_lowercase().ends_with(".gguf") || model.name.contains("/blobs/sha256-");
        (!model.name.is_empty() && !is_gguf).then_some(model)
    }
}

/// As Python's `argparse` reads it: the last wins, and an equals sign or underscores will do.
fn value_of(words: &[String], flag: &str) -> Option<String> {
    words.iter().enumerate().rev().find_map(|(place, word)| {
        let word = word.strip_prefix("--")?;
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let value = value.or(words.get(place + 1).map(String::as_str))?;
        (name.replace('_', "-") == flag).then(|| value.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Option<ServerModel> {
        ServerModel::parse(&line.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn each_servers_command_line_names_its_model() {
        for line in [
            "/usr/bin/python3 /usr/local/bin/vllm serve org/m --port 8000",
            "python3 -m vllm.entrypoints.openai.api_server --model other --model=org/m",
            "vllm serve weights.gguf --tokenizer org/m --tokenizer-mode auto",
            "python3 -m sglang.launch_server --model-path other --tokenizer_path org/m",
            "python3 /usr/bin/trtllm-serve org/m",
            "trtllm-serve serve org/m",
            "text-generation-launcher --model-id org/m",
        ] {
            assert_eq!(parse(line), Some(ServerModel { name: "org/m".into(), ..Default::default() }), "{line}");
        }
    }

    #[test]
    fn other_command_lines_name_none() {
        for line in ["ollama serve", "llama-server --model m.GGUF", "vllm serve --config c.yaml", "x --model", ""] {
            assert_eq!(parse(line), None, "{line}");
        }
    }
}

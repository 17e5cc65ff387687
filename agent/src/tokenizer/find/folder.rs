//! The files of a Hugging Face model folder that say how text becomes tokens.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::root::Root;

const MAX_TOKENIZER: u64 = 64 << 20;
const MAX_CONFIG: u64 = 8 << 20;
pub(super) const MAX_TEMPLATE: u64 = 1 << 20;

#[derive(Hash)]
pub(in crate::tokenizer) struct Definition {
    /// The text of `tokenizer.json`, which only the sandbox parses.
    pub(in crate::tokenizer) tokenizer: String,
    /// Or why the prompts of chats cannot be counted.
    pub(in crate::tokenizer) chat: Result<Chat, String>,
}

#[derive(Hash, Serialize, Deserialize)]
pub(in crate::tokenizer) struct Chat {
    pub(in crate::tokenizer) template: String,
    /// For requests that have tools, where a model has a template apart for them.
    pub(in crate::tokenizer) tool_template: Option<String>,
    pub(in crate::tokenizer) special_tokens: BTreeMap<String, String>,
    /// The server's default arguments, as JSON.
    pub(in crate::tokenizer) arguments: Option<String>,
}

/// `path` is a folder or a `tokenizer.json` in one. A `template` takes the place of the folder's.
pub(super) fn read(root: &Root, path: &Path, template: Result<Option<String>>) -> Result<Definition> {
    let (folder, file) = match root.metadata(path)?.is_dir() {
        true => (path, path.join("tokenizer.json")),
        false => (path.parent().unwrap_or(path), path.to_owned()),
    };
    let tokenizer = root.read(&file, MAX_TOKENIZER)?.context("the folder has no tokenizer.json")?;
    let chat = template.and_then(|template| read_chat(root, folder, template));
    Ok(Definition { tokenizer, chat: chat.map_err(|error| format!("{error:#}")) })
}

fn read_chat(root: &Root, folder: &Path, template: Option<String>) -> Result<Chat> {
    let json = |name: &str| -> Result<Map<String, Value>> {
        let Some(text) = root.read(&folder.join(name), MAX_CONFIG)? else { return Ok(Map::new()) };
        serde_json::from_str(&text).map_err(|error| anyhow!("{name} {}", describe_json_error(&error)))
    };
    let jinja = |name: &str| root.read(&folder.join(name), MAX_TEMPLATE);

    let config = json("tokenizer_config.json")?;
    let (template, tool_template) = match (template, jinja("chat_template.jinja")?) {
        (Some(template), _) => (Some(template), None),
        (None, Some(template)) => (Some(template), jinja("additional_chat_templates/tool_use.jinja")?),
        (None, None) => match named_template(&config, "default") {
            Some(template) => (Some(template), named_template(&config, "tool_use")),
            None => (named_template(&json("chat_template.json")?, "default"), None),
        },
    };
    let template = template.context("it has no chat template in chat_template.jinja or tokenizer_config.json")?;

    let special_tokens = json("special_tokens_map.json")?.into_iter().chain(config).filter_map(|(name, token)| {
        let token = token.get("content").unwrap_or(&token).as_str()?.to_owned();
        name.ends_with("_token").then_some((name, token))
    });
    Ok(Chat { template, tool_template, special_tokens: special_tokens.collect(), arguments: None })
}

/// A configuration holds one template, or a list of named ones.
fn named_template(config: &Map<String, Value>, name: &str) -> Option<String> {
    let template = match config.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        only => Some(only).filter(|_| name == "default")?,
    };
    template.as_str().map(str::to_owned)
}

/// Quotes nothing, since a link may have led to a file that is not a tokenizer's.
pub(in crate::tokenizer) fn describe_json_error(error: &serde_json::Error) -> String {
    match error.is_data() {
        true => format!("has unexpected content at line {}, column {}", error.line(), error.column()),
        false => format!("is not valid JSON ({error})"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chat(files: &[(&str, &str)]) -> Result<Chat, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files.iter().chain(&[("tokenizer.json", "{}")]) {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        read(&Root::own(), &folder.path().join("tokenizer.json"), Ok(None)).unwrap().chat
    }

    #[test]
    fn the_template_is_found_wherever_transformers_has_kept_it() {
        let templates = |files: &[(&str, &str)]| chat(files).map(|chat| (chat.template, chat.tool_template)).unwrap();
        let plain = ("tokenizer_config.json", "\u{feff}{\r\n\"chat_template\": \"a\"}");
        let named = r#"{"chat_template":[{"name":"tool_use","template":"t"},{"name":"default","template":"d"}]}"#;
        assert_eq!(templates(&[plain]), ("a".into(), None));
        assert_eq!(templates(&[plain, ("chat_template.jinja", "b")]), ("b".into(), None));
        assert_eq!(templates(&[("chat_template.json", plain.1)]), ("a".into(), None));
        assert_eq!(templates(&[("tokenizer_config.json", named)]), ("d".into(), Some("t".into())));
    }

    #[test]
    fn special_tokens_are_strings_or_objects_in_either_file() {
        let config = r#"{"chat_template":"","bos_token":{"content":"<s>"},"pad_token":null,"add_bos_token":true}"#;
        let map = r#"{"bos_token":"old","eos_token":"</s>"}"#;
        let tokens =
            chat(&[("tokenizer_config.json", config), ("special_tokens_map.json", map)]).unwrap().special_tokens;
        assert_eq!(format!("{tokens:?}"), r#"{"bos_token": "<s>", "eos_token": "</s>"}"#);
    }

    #[test]
    fn a_broken_configuration_costs_only_the_template_and_is_not_quoted() {
        let trouble = |config| chat(&[("tokenizer_config.json", config)]).err().unwrap();
        assert_eq!(trouble("{,"), "tokenizer_config.json is not valid JSON (key must be a string at line 1 column 2)");
        assert_eq!(trouble("\"secret\""), "tokenizer_config.json has unexpected content at line 1, column 8");
    }
}

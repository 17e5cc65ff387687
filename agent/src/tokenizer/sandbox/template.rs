//! A chat request to the text that the model reads.

use minijinja::{Environment, Value};

use super::conversation::{self, ContentFormat, member, members};
use super::jinja;
use crate::tokenizer::find::Chat;

/// With one of these, the server makes the prompt in a way that is not followed here.
const UNFOLLOWED: [&str; 2] = ["chat_template", "truncate_prompt_tokens"];
/// Members of a request that a template sees under the same name.
const PASSED_ON: [&str; 4] = ["tools", "documents", "reasoning_effort", "add_generation_prompt"];

pub(super) struct ChatTemplate {
    jinja: Environment<'static>,
    /// The special tokens, and the server's own default arguments.
    defaults: Value,
    format: ContentFormat,
}

pub(super) struct Rendered {
    pub(super) text: String,
    pub(super) add_special_tokens: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Unrendered {
    /// The request does not show all that the model reads.
    Unseen,
    Failed {
        line: Option<usize>,
    },
}

impl ChatTemplate {
    pub(super) fn compile(chat: Chat) -> Result<Self, String> {
        let mut jinja = jinja::environment();
        for (name, source) in [("default", Some(chat.template)), ("tool_use", chat.tool_template)] {
            let Some(source) = source else { continue };
            let source = jinja::without_generation_tags(&source).replace("\r\n", "\n");
            jinja.add_template_owned(name, source).map_err(|error| {
                format!("its chat template has a {} at line {}", error.kind(), error.line().unwrap_or(1))
            })?;
        }
        let arguments: Value = chat.arguments.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        let tokens = chat.special_tokens.into_iter().map(|(name, token)| (name.into(), token.into()));
        let defaults = Value::from_pairs(tokens.chain(members(&arguments)));

        let mut template = Self { jinja, defaults, format: ContentFormat::String };
        template.format = match (template.reads(ContentFormat::String), template.reads(ContentFormat::Parts)) {
            (true, true) => ContentFormat::Either,
            (false, true) => ContentFormat::Parts,
            (_, false) => ContentFormat::String,
        };
        Ok(template)
    }

    /// Given content in a form that it does not read, a template fails, drops the text, or prints the quotes around it.
    fn reads(&mut self, format: ContentFormat) -> bool {
        self.format = format;
        let trial = self.render(r#"{"messages":[{"role":"user","content":"<trial>"}]}"#, '\n').map(|trial| trial.text);
        trial.is_ok_and(|text| text.contains("<trial>") && !text.contains("<trial>'") && !text.contains("<trial>\""))
    }

    pub(super) fn render(&self, request: &str, joiner: char) -> Result<Rendered, Unrendered> {
        let request: Value = serde_json::from_str(request).map_err(|_| Unrendered::Unseen)?;
        let is_set = |name: &str| member(&request, name).is_some_and(|value| value.is_true());
        if UNFOLLOWED.into_iter().any(is_set) {
            return Err(Unrendered::Unseen);
        }
        let messages = member(&request, "messages").and_then(|messages| {
            let prepared =
                messages.try_iter().ok()?.map(|message| conversation::prepare(&message, self.format, joiner));
            prepared.collect::<Option<Vec<_>>>()
        });
        let messages = messages.ok_or(Unrendered::Unseen)?;
        let continued = messages.last().filter(|_| is_set("continue_final_message")).and_then(conversation::texts);

        // Later ones win.
        let unset =
            [("tools", ().into()), ("documents", ().into()), ("add_generation_prompt", continued.is_none().into())];
        let passed_on = PASSED_ON.into_iter().filter_map(|name| Some((name.into(), member(&request, name)?)));
        let variables = unset.into_iter().map(|(name, value)| (Value::from(name), value));
        let variables = variables
            .chain(members(&self.defaults))
            .chain(passed_on.filter(|(_, value)| value.len() != Some(0)))
            .chain(members(&member(&request, "chat_template_kwargs").unwrap_or_default()))
            .chain([("messages".into(), messages.into())]);

        let for_tools = self.jinja.get_template("tool_use").ok().filter(|_| is_set("tools"));
        let template = for_tools.map_or_else(|| self.jinja.get_template("default"), Ok);
        let rendered = template.and_then(|template| template.render(Value::from_pairs(variables)));
        let mut text = rendered.map_err(|error| Unrendered::Failed { line: error.line() })?;
        if let Some(last) = continued.as_ref().and_then(|texts| texts.last()) {
            let start = text.rfind(last.trim()).ok_or(Unrendered::Failed { line: None })?;
            let kept = if text[start..].starts_with(last.trim_start()) { last.trim_start() } else { last.trim() };
            text.truncate(start + kept.len());
        }
        Ok(Rendered { text, add_special_tokens: is_set("add_special_tokens") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRINGS: &str = "{{ bos_token }}{% for m in messages %}[{{ m.role + ':' + m.content }}]{% endfor %}\
                           {% if add_generation_prompt %}>{% endif %}";
    const PARTS: &str = "{% for m in messages %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endfor %}";
    const HELLO: &str = r#""messages":[{"role":"u","content":"hi "}]"#;

    fn chat(template: &str) -> Chat {
        let special_tokens = [("bos_token".into(), "^".into())].into();
        Chat { template: template.into(), tool_template: None, special_tokens, arguments: None }
    }

    fn render(chat: Chat, members: &str) -> Result<String, Unrendered> {
        ChatTemplate::compile(chat).unwrap().render(&format!("{{{members}}}"), '\n').map(|rendered| rendered.text)
    }

    #[test]
    fn the_generation_prompt_is_added_unless_the_request_says_otherwise() {
        for (more, expected) in [
            ("", "^[u:hi ]>"),
            (r#","add_generation_prompt":false"#, "^[u:hi ]"),
            (r#","continue_final_message":true"#, "^[u:hi "),
        ] {
            assert_eq!(render(chat(STRINGS), &format!("{HELLO}{more}")).unwrap(), expected);
        }
    }

    #[test]
    fn content_takes_the_form_that_the_template_reads() {
        let messages = r#""messages":[{"role":"u","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]},
            {"role":"a","content":null},{"role":"u","content":"c"}]"#;
        assert_eq!(render(chat(STRINGS), messages).unwrap(), "^[u:a\nb][a:][u:c]>");
        assert_eq!(render(chat("{{ messages[0].content }}"), messages).unwrap(), "a\nb");
        assert_eq!(render(chat(PARTS), messages).unwrap(), "(a)(b)(c)");
        let either =
            "{% for m in messages %}{{ m.content if m.content is string else m.content[-1].text }};{% endfor %}";
        assert_eq!(render(chat(either), messages).unwrap(), "b;;c;");
    }

    #[test]
    fn a_prompt_with_an_image_or_a_template_of_its_own_is_unknown() {
        let image = r#""messages":[{"role":"u","content":[{"type":"image_url","image_url":{"url":"data:,"}}]}]"#;
        for request in [image, &format!(r#"{HELLO},"chat_template":"x""#), r#""messages":[1]"#] {
            assert_eq!(render(chat(PARTS), request), Err(Unrendered::Unseen));
        }
    }

    #[test]
    fn tools_keep_their_order_and_arguments_become_objects() {
        let tool_template = Some("{{ tools | tojson }} {{ messages[0].tool_calls[0].function.arguments.city }}".into());
        let chat = || Chat { tool_template: tool_template.clone(), ..chat("{{ tools is none }}") };
        let request = r#""messages":[{"role":"a","tool_calls":[{"function":{"arguments":"{\"city\":\"Oslo\"}"}}]}]"#;
        assert_eq!(
            render(chat(), &format!(r#"{request},"tools":[{{"z":1,"a":2}}]"#)).unwrap(),
            r#"[{"z": 1, "a": 2}] Oslo"#
        );
        assert_eq!(render(chat(), &format!(r#"{request},"tools":[]"#)).unwrap(), "True");
    }

    #[test]
    fn a_requests_arguments_win_over_the_servers() {
        let chat = Chat { arguments: Some(r#"{"a":1,"b":2}"#.into()), ..chat("{{ a }}{{ b }}{{ reasoning_effort }}") };
        let request = format!(r#"{HELLO},"chat_template_kwargs":{{"b":3}},"reasoning_effort":"low""#);
        assert_eq!(render(chat, &request).unwrap(), "13low");
    }

    #[test]
    fn a_templates_errors_tell_the_line_and_quote_nothing() {
        let raising = chat("\n{{ raise_exception(messages[0].content) }}");
        assert_eq!(render(raising, HELLO), Err(Unrendered::Failed { line: Some(2) }));
        let error = ChatTemplate::compile(chat("\n\n{% secret %}")).err().unwrap();
        assert_eq!(error, "its chat template has a syntax error at line 3");
    }
}

//! Which tokenizer is used, and what is said of one that cannot be.

use tokenprobe_tests::{agent_path, eventually};

use super::*;

fn doctor(server: &Server, args: &[&str]) -> String {
    let output = Command::new(agent_path()).args(["doctor", "--pid", &server.puppet.pid()]).args(args).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    text.lines().filter(|line| line.contains(" tokenizer  ")).collect()
}

#[test]
fn a_named_tokenizer_counts_only_for_its_model() {
    let (mut server, folder) = (Server::start(), model(TEMPLATE));
    let named = format!("org/a={}/tokenizer.json", folder.path().display());
    let agent = Agent::start_with(|it| it.args(["--pid", &server.puppet.pid()]).env("TOKENPROBE_TOKENIZER", named));
    assert_eq!(["org/a", "b"].map(|model| greet(&mut server, &agent, model)), [COUNTED, ESTIMATED]);
}

#[test]
fn the_model_on_the_servers_command_line_is_used_unless_that_is_switched_off() {
    let folder = tempfile::tempdir().unwrap();
    write_model(&folder.path().join("m"), TEMPLATE);
    let mut server = server_with(|it| it.args(["serve", "m"]).current_dir(&folder));
    let line = doctor(&server, &[]);
    assert!(line.starts_with("  ok ") && line.contains("counting tokens with \"m\" of process"), "{line}");
    assert!(doctor(&server, &["--tokenizer", "off"]).contains("switched off"));
    assert!(doctor(&Server::start(), &[]).contains("names no Hugging Face model"));

    for (flags, expected) in [(&[][..], COUNTED), (&["off"], ESTIMATED)] {
        let agent = trace(&server, flags);
        assert_eq!(greet(&mut server, &agent, "m"), expected);
    }
}

#[test]
fn a_model_that_is_downloaded_later_is_found_in_the_servers_cache() {
    let home = tempfile::tempdir().unwrap();
    let mut server = server_with(|it| it.args(["--model-path", "org/m"]).env_clear().env("HOME", home.path()));
    let agent = trace(&server, &[]);
    assert_eq!(greet(&mut server, &agent, "early"), ESTIMATED);

    let repository = home.path().join(".cache/huggingface/hub/models--org--m");
    write_model(&repository.join("snapshots/abc"), TEMPLATE);
    fs::create_dir(repository.join("refs")).unwrap();
    fs::write(repository.join("refs/main"), "abc").unwrap();
    let mut models = (0..).map(|number| format!("m{number}"));
    eventually("a count", || (greet(&mut server, &agent, &models.next().unwrap()) == COUNTED).then_some(()));
    assert_eq!(agent.log().matches("cannot count tokens").count(), 1, "{}", agent.log());
}

#[test]
fn an_unreadable_tokenizer_gets_one_message_and_tracing_goes_on() {
    let [good, cut, foreign, empty, bad_template] = [TEMPLATE, "", "", "", "{% for %}"].map(model);
    fs::write(cut.path().join("tokenizer.json"), "{\"version\":").unwrap();
    fs::write(foreign.path().join("tokenizer.json"), "{\"version\":\"hunter2\"}").unwrap();
    fs::remove_file(empty.path().join("tokenizer.json")).unwrap();
    let cases = [
        ("cut", cut.path(), "tokenizer.json is not valid JSON (EOF", ESTIMATED),
        ("foreign", foreign.path(), "tokenizer.json has unexpected content", ESTIMATED),
        ("empty", empty.path(), "the folder has no tokenizer.json", ESTIMATED),
        ("absent", &empty.path().join("absent"), "No such file or directory", ESTIMATED),
        ("template", bad_template.path(), "its chat template has a syntax error at line 1", OUTPUT_COUNTED),
    ];
    let flags = cases.map(|(model, path, ..)| format!("{model}={}", path.display()));
    let flags: Vec<_> = flags.iter().map(String::as_str).chain(good.path().to_str()).collect();

    let mut server = Server::start();
    let agent = trace(&server, &flags);
    for (model, _, message, expected) in cases {
        assert_eq!(greet(&mut server, &agent, model), expected, "{model}");
        let log = agent.log();
        let said: Vec<_> = log.lines().filter(|line| line.contains(&format!("{model:?}"))).collect();
        assert!(matches!(said[..], [line] if line.contains(message)) && !log.contains("hunter2"), "{log}");
    }
    assert_eq!(greet(&mut server, &agent, "other"), COUNTED);
}

//! `tokenprobe install-shim`, and the file that it writes.

use std::os::unix::fs::MetadataExt;

use tokenprobe_tests::agent_path;

use super::*;

fn readelf(option: &str, doubles: &Doubles) -> String {
    let output = Command::new("readelf").args(["--wide", option]).arg(doubles.install_shim()).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn installing_over_a_shim_that_is_in_use_leaves_its_server_running() {
    let (mut server, mut shim) = Server::tracing(&[]);
    server.doubles.install_shim();
    assert!(server.proc("maps").contains("libtokenprobe_cupti.so (deleted)"));
    server.assert_is_traced_by(&mut shim);
    server.host.exit_cleanly();
}

#[test]
fn every_user_can_load_it_whatever_the_umask_and_the_path_shown_is_absolute() {
    let folder = tempfile::tempdir().unwrap();
    let mut install = Command::new("sh");
    install.args(["-c", r#"umask 077 && exec "$0" install-shim new/lib"#]).arg(agent_path()).current_dir(&folder);
    let said = String::from_utf8(install.output().unwrap().stdout).unwrap();

    let shim = folder.path().join("new/lib/libtokenprobe_cupti.so");
    assert!(said.contains(&format!("CUDA_INJECTION64_PATH={}\n", shim.display())), "{said}");
    assert!(shim.ancestors().take(3).all(|path| fs::metadata(path).unwrap().mode() & 0o777 == 0o755));
    assert_eq!(fs::read_dir(shim.parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn a_folder_that_cannot_be_written_is_named_in_the_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(agent_path()).arg("install-shim").arg(file.path()).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains(file.path().to_str().unwrap()));
}

#[test]
fn it_asks_for_no_version_of_glibc_and_can_never_be_unloaded() {
    let doubles = Doubles::stage();
    let versions = readelf("--version-info", &doubles);
    assert!(versions.contains("libgcc_s.so.1") && !versions.contains("GLIBC_"), "{versions}");
    let dynamic = readelf("--dynamic", &doubles);
    for needed in ["NODELETE", "libpthread.so.0", "libdl.so.2"] {
        assert!(dynamic.contains(needed), "{dynamic}");
    }
}

#[test]
fn it_exports_no_name_that_could_stand_in_for_one_of_the_servers() {
    let symbols = readelf("--dyn-syms", &Doubles::stage());
    let defined = symbols.lines().filter(|line| line.contains(" GLOBAL ") && !line.contains(" UND "));
    let names = defined.filter_map(|line| line.rsplit(' ').next()).filter(|name| !name.starts_with("tokenprobe_"));
    assert_eq!(names.collect::<Vec<_>>(), ["InitializeInjection"]);
}

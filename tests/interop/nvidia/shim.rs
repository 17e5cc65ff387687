//! The shim under the real driver, with the real CUPTI, under an old glibc, and against the real headers.

#[path = "../../doubles/cupti/src/layout.rs"]
#[expect(unreachable_pub, dead_code, reason = "it is the double's")]
mod layout;
#[path = "../../doubles/link.rs"]
#[expect(unreachable_pub, dead_code, reason = "it is the doubles'")]
mod link;

use std::fs;
use std::io::read_to_string;
use std::path::Path;
use std::process::{Command, Stdio};

use strum::VariantArray;
use tokenprobe_abi::shim::{Message, Passive, Work};
use tokenprobe_tests::Process;
use tokenprobe_tests::cuda::{DEVICE_ADDRESS, Doubles, Host, Ran, ShimSocket};
use tokenprobe_tests::install::run;
use tokenprobe_tests::programs::nvidia::Nvidia;

/// The shim got as far as the machine allows: it took the version, found every function, and tried to subscribe.
fn assert_reached_cupti(first: Message) {
    assert!(matches!(first, Message::Passive(Passive::CuptiFailed(_)) | Message::Tracing { .. }), "{first:?}");
}

fn cuptis_in(pid: u32) -> Vec<String> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let paths = maps.lines().filter_map(|line| line.find('/').map(|at| line[at..].to_owned()));
    let mut cuptis: Vec<_> = paths.filter(|path| path.contains("/libcupti.so")).collect();
    cuptis.dedup();
    cuptis
}

#[test]
fn the_real_driver_loads_one_shim_with_either_cupti_and_the_process_lives() {
    let Nvidia { libcuda, cuptis: [twelve, thirteen], .. } = Nvidia::install().unwrap();
    for (cupti, other) in [(&twelve, &thirteen), (&thirteen, &twelve)] {
        for loaded_by_server in [false, true] {
            let doubles = Doubles::stage();
            let path = doubles.folder().join("shim.sock");
            let socket = ShimSocket::bind(&path);
            let setting = if loaded_by_server { &other.library } else { &cupti.library };
            let mut host = Host::start(|command| doubles.inject(command, &path).env("TOKENPROBE_CUPTI_PATH", setting));
            host.load(&libcuda);
            if loaded_by_server {
                host.load(&cupti.library);
            }
            let result = host.ask("init");
            let (_shim, first) = socket.welcome();
            println!("CUPTI {}: cuInit gave {result}, and the shim said {first:?}", cupti.version);

            assert_reached_cupti(first);
            assert_eq!(cuptis_in(host.process.id()), [cupti.library.canonicalize().unwrap().to_str().unwrap()]);
            assert_eq!(host.ask("init"), result);
            host.exit_cleanly();
        }
    }
}

#[test]
fn the_shim_decodes_buffers_that_the_real_cupti_iterates() {
    for cupti in Nvidia::install().unwrap().cuptis {
        let doubles = Doubles::stage();
        let path = doubles.folder().join("shim.sock");
        let socket = ShimSocket::bind(&path);
        let mut host = Host::start(|command| {
            doubles.inject(command, &path).env("CUPTI_DOUBLE_ITERATE_WITH", &cupti.library);
            command.env("CUPTI_DOUBLE_VERSION", cupti.version.to_string())
        });
        host.load(&doubles.libcuda());
        host.ask("init");
        let (mut shim, _) = socket.welcome();

        let graph = host.ask("capture 0 5");
        let mut truth = Vec::new();
        // They queue behind the first, so they share a buffer and each is found from the size of the one before.
        for _ in 0..3 {
            truth.push((Work::Graph { id: graph as u32 }, host.submit(&format!("graph {graph} 0 200000"))));
            truth.push((Work::Kernel, host.submit("kernels 1 0 10")));
            host.ask(&format!("call cuMemsetD8Async {DEVICE_ADDRESS} 0 64 0"));
            truth.push((Work::Kernel, host.submit("last")));
            truth.push((Work::CopyToHost { bytes: 24 }, host.submit("copy 24 0 10")));
        }
        let mut sent = shim.until_flushed(host.submit("last").end);
        sent.retain(|message| matches!(message, Message::Ran { .. } | Message::Dropped(_)));

        let record =
            |(work, Ran { correlation, start, end })| Message::Ran { work, correlation, stream: 7, start, end };
        assert_eq!(sent, truth.into_iter().map(record).collect::<Vec<_>>(), "CUPTI {}", cupti.version);
        assert_eq!(cuptis_in(host.process.id()).len(), 2, "the real one did the iterating");
    }
}

/// The shim works against the doubles, so if they are true to the headers, so is the shim.
#[test]
fn the_doubles_layouts_and_constants_are_those_of_the_real_headers() {
    for cupti in Nvidia::install().unwrap().cuptis {
        let functions = link::Api::VARIANTS.iter().map(|api| (api, *api as u32));
        let known =
            functions.filter(|(_, id)| cupti.version >= 130_000 || *id < link::Api::cuMemcpyBatchAsync_v2 as u32);
        let mut claims = layout::claims(cupti.version);
        claims.extend(known.map(|(api, id)| format!("CUPTI_DRIVER_TRACE_CBID_{api:?} == {id}")));
        claims.push(format!("CUPTI_API_VERSION == {}", cupti.version));

        let asserts: String = claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")).collect();
        let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        fs::write(&source, format!("#include <stddef.h>\n#include <cupti.h>\n{asserts}")).unwrap();
        let includes = cupti.includes.iter().flat_map(|folder| [Path::new("-isystem"), folder]);
        run(Command::new("cc").arg("-fsyntax-only").args(includes).arg(source.path())).unwrap();
    }
}

#[test]
fn the_shim_runs_under_glibc_2_28() {
    let Nvidia { libcuda, cuptis: [_, cupti], old_system, old_libgcc } = Nvidia::install().unwrap();
    let doubles = Doubles::stage();
    let program = doubles.folder().join("old_host");
    let mut compile = Command::new("cc");
    compile.arg("--sysroot").arg(&old_system).arg("-B").arg(old_system.join("usr/lib64"));
    compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/interop/nvidia/old_host.c"));
    run(compile.args(["-ldl", "-o"]).arg(&program)).unwrap();

    let path = doubles.folder().join("shim.sock");
    let socket = ShimSocket::bind(&path);
    let libraries = std::env::join_paths([old_system.join("lib64"), old_libgcc]).unwrap();
    let mut command = Command::new(old_system.join("lib64/ld-2.28.so"));
    command.args(["--inhibit-cache", "--library-path"]).arg(libraries).arg(program).arg(libcuda);
    // A folder, so that the shim's own `stat` is called too.
    doubles.inject(&mut command, &path).env("TOKENPROBE_CUPTI_PATH", cupti.library.parent().unwrap());
    let mut host = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));

    assert_reached_cupti(socket.welcome().1);
    // Only its thread can connect a second time.
    assert_reached_cupti(socket.welcome().1);
    assert!(host.wait().unwrap().success());
    assert_eq!(read_to_string(host.stdout.take().unwrap()).unwrap(), "2.28\n");
}

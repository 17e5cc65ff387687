#![expect(unreachable_pub, reason = "aya's macros make every program public")]

mod callers;
mod connection;
mod copy;
mod cuda;
mod go_tls;
mod kernel;
mod libc;
mod openssl;
mod ring;
mod selection;
mod syscalls;
mod tls;
mod transfer;

/// The kernel lends its tracing helpers only to programs that declare a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects this loop, so a probe that could panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}

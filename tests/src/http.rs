//! Just enough of an HTTP/1.1 client for servers on loopback. It shares no code with the agent that it checks.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::process::PATIENCE;

pub(crate) fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// The status and body of a page on a loopback port.
pub fn get(port: u16, path: &str) -> io::Result<(u16, String)> {
    let mut stream = connect(port)?;
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n\r\n").as_bytes())?;
    let response = Message::read(io::BufReader::new(stream))?;
    Ok((response.status()?, io::read_to_string(response)?))
}

/// A request or response whose head has been read. Reading it gives the body, and never waits for more than one
/// piece of it.
pub struct Message<R> {
    pub(crate) source: R,
    head: Vec<String>,
    chunked: bool,
    /// Of the body or, if that is chunked, of the current chunk.
    left: u64,
}

impl<R: BufRead> Message<R> {
    pub fn read(mut source: R) -> io::Result<Self> {
        let lines = source.by_ref().lines();
        let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty)).collect::<Result<_, _>>()?;
        let mut message = Self { source, head, chunked: false, left: 0 };
        message.chunked = message.header("transfer-encoding") == Some("chunked");
        if !message.chunked {
            message.left =
                message.header("content-length").map_or(Ok(u64::MAX), str::parse).map_err(io::Error::other)?;
        }
        Ok(message)
    }

    /// A response's status, or a request's path.
    pub fn second_word(&self) -> io::Result<&str> {
        self.head.first().and_then(|line| line.split(' ').nth(1)).ok_or(ErrorKind::UnexpectedEof.into())
    }

    pub(crate) fn status(&self) -> io::Result<u16> {
        self.second_word()?.parse().map_err(io::Error::other)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.iter().filter_map(|line| line.split_once(':'));
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    fn start_chunk(&mut self) -> io::Result<()> {
        let mut lines = self.source.by_ref().lines();
        let size = lines.find(|line| !line.as_ref().is_ok_and(String::is_empty)).ok_or(ErrorKind::UnexpectedEof)??;
        self.left = u64::from_str_radix(&size, 16).map_err(io::Error::other)?;
        if self.left == 0 {
            // Closing with the last line end unread would reset the connection.
            lines.next().transpose()?;
            self.chunked = false;
        }
        Ok(())
    }
}

impl<R: BufRead> Read for Message<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunked && self.left == 0 {
            self.start_chunk()?;
        }
        let length = self.source.by_ref().take(self.left).read(buffer)?;
        self.left -= length as u64;
        Ok(length)
    }
}

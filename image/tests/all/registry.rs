use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use moorline_image::documents::{Wanted, sha256};
use moorline_image::{Login, Registry};
use moorline_kernel::base::ErrorCode;

/// Gives these answers in turn, one on each connection. Returns its address, and the heads of the requests in lower case.
fn server(answers: Vec<String>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = listener.local_addr().unwrap().to_string();
    let (tell, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for answer in answers {
            let (mut socket, _) = listener.accept().unwrap();
            let lines =
                BufReader::new(&socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let _ = tell.send(Vec::from_iter(lines).join("\n").to_lowercase());
            let _ = socket.write_all(answer.as_bytes());
        }
    });
    (addr, requests)
}

fn answer(status: u16, header: &str, body: &str) -> String {
    let header = if header.is_empty() { String::new() } else { format!("{header}\r\n") };
    format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\n{header}Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

fn registry(addr: &str, rest: &str) -> Registry {
    let login = Login::for_registry(b"a:b", addr).unwrap();
    Registry::new(format!("{addr}/team/app{rest}").parse().unwrap(), Some(login), false)
}

#[test]
fn a_login_goes_to_the_token_service_a_token_to_the_registry_and_neither_to_a_redirect() {
    let (storage, stored) = server(vec![answer(200, "", "{}"), answer(401, "WWW-Authenticate: Basic", "")]);
    let (tokens, asked) =
        server(vec![answer(200, "", r#"{"token":"one"}"#), answer(200, "", r#"{"access_token":"two"}"#)]);
    let challenge =
        answer(401, &format!(r#"WWW-Authenticate: Bearer realm="http://{tokens}/token",service="reg""#), "");
    let away = answer(307, &format!("Location: http://{storage}/signed"), "");
    let (addr, requests) =
        server(vec![challenge.clone(), answer(302, "Location: /moved", ""), away.clone(), challenge, away]);
    let mut registry = registry(&addr, ":1");
    assert_eq!(registry.resolve().unwrap(), (sha256(b"{}"), b"{}".to_vec()));
    // The token has run out, and then the storage asks for a login itself.
    assert_eq!(registry.resolve().unwrap_err().code(), ErrorCode::Forbidden);

    let credentials = |requests: Receiver<String>| {
        let header = |head: String| {
            head.lines().find_map(|line| line.strip_prefix("authorization: ")).unwrap_or("").to_owned()
        };
        Vec::from_iter(requests.iter().map(header))
    };
    assert!(
        asked.recv().unwrap().starts_with("get /token?service=reg&scope=repository%3ateam%2fapp%3apull ")
    );
    assert_eq!(credentials(asked), ["basic ytpi"]);
    assert_eq!(credentials(requests), ["", "bearer one", "bearer one", "bearer one", "bearer two"]);
    assert_eq!(credentials(stored), ["", ""]);
}

#[test]
fn plain_http_goes_no_further_than_loopback() {
    // It is refused before anything is sent, and on Linux that address is this machine too.
    let (addr, _) = server(vec![answer(307, "Location: http://0.0.0.0:1/", "")]);
    assert!(registry(&addr, "").resolve().unwrap_err().message().contains("not HTTPS"));
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_long() {
    let limited = |seconds| answer(429, &format!("Retry-After: {seconds}"), "");
    let (addr, _requests) =
        server(vec![limited(1), answer(503, "", ""), answer(200, "", "{}"), limited(3600)]);
    let (mut registry, began) = (registry(&addr, ""), Instant::now());
    registry.resolve().unwrap();
    assert!(began.elapsed().as_secs() >= 1);
    let error = registry.resolve().unwrap_err();
    assert!(error.code() == ErrorCode::Busy && error.message().contains("3600s"), "{error}");
}

#[test]
fn a_manifest_must_match_the_digest_that_was_asked_for() {
    let (addr, _requests) = server(vec![answer(200, "", "{ }"), answer(200, "", &" ".repeat(5 << 20))]);
    let mut registry = registry(&addr, &format!("@sha256:{}", sha256(b"{}")));
    assert_eq!(
        [(); 2].map(|()| registry.resolve().unwrap_err().code()),
        [ErrorCode::Damaged, ErrorCode::Limit]
    );
}

#[test]
fn a_broken_download_goes_on_where_it_was_if_the_registry_can_do_that() {
    let cut = |answer: String, lost: usize| answer[..answer.len() - lost].to_owned();
    let whole = answer(200, "", "0123456789");
    let (addr, requests) = server(vec![cut(whole.clone(), 7), cut(whole, 4), answer(206, "", "6789")]);
    let wanted = Wanted { digest: sha256(b"0123456789"), diff_id: sha256(b""), size: 10 };
    let (mut file, mut text) = (tempfile::tempfile().unwrap(), String::new());
    registry(&addr, "").download(wanted, &file, |_| true).unwrap();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    assert_eq!(text, "0123456789");
    let heads = Vec::from_iter(requests);
    assert!(heads[1].contains("range: bytes=3-") && heads[2].contains("range: bytes=6-"));
}

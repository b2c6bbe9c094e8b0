//! The status page.

use std::process::Command;

use super::Admin;
use crate::support::tools::{run_blocking, stdout_of};

/// The page after its script has run for a few of its seconds, without that script.
pub async fn rendered(address: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new("chromium");
    // Its sandbox does not start as root, which is how containers run tests.
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server"]);
    chromium.args([
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]);
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.args(["--virtual-time-budget=3500", "--dump-dom", &format!("http://{address}/")]);
    let page = run_blocking(move || stdout_of(&mut chromium)).await;
    page.split_once("<script").unwrap().0.to_owned()
}

#[tokio::test]
async fn the_page_may_load_nothing_from_elsewhere() {
    let (head, _) = Admin::start(&["support"]).await.get("/").await;
    assert!(head.contains("content-security-policy: default-src 'none'; script-src 'sha256-"));
    assert!(!head.contains("unsafe") && !head.contains('*'), "{head}");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_browser_shows_the_flow_the_charts_and_problems_first_as_text() {
    let admin = Admin::working(&["support", "sales"]).await;
    admin.agents[0].1.events_published.inc_by(12_345);
    admin.add_backlog(0);
    admin.health.set_dead_letters(4321);
    admin.block(1, "<img src=x> was refused");
    let page = rendered(&admin.address).await;
    for text in [
        "<title>Ready, 1 problem",
        ">Leader<",
        ">Kafka<",
        ">1 of 2 agents working<",
        ">12,345<",
        ">4,321<",
        ">300,000</td>",
        ">oldest 2 h, 299,000&nbsp;parked<",
        ">0 failed, 12&nbsp;cancelled<",
        "class=\"curve out\"",
        "&lt;img src=x&gt; was refused",
        ">Replace the token<",
    ] {
        assert!(page.contains(text), "no {text} in\n{page}");
    }
    assert!(page.find(">sales</b>").unwrap() < page.find(">support</b>").unwrap());
    assert!(!page.contains("NaN") && !page.contains("undefined"), "{page}");
}

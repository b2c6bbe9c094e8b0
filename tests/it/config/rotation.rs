//! Secrets whose files change while the bridge runs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use relay_bridge::internals::config::{Config, watch_secret_files};

use super::{WHSEC, exposed};
use crate::support::{TEST_TIMEOUT, eventually};

/// Writes a new folder and swaps a symlink to it, as the kubelet does.
fn mount(root: &Path, files: &[(&str, &str)]) {
    let folder = tempfile::tempdir_in(root).unwrap().keep();
    for (name, text) in files {
        fs::write(folder.join(name), text).unwrap();
    }
    symlink(folder, root.join("next")).unwrap();
    fs::rename(root.join("next"), root.join("data")).unwrap();
}

#[tokio::test]
async fn a_good_new_secret_replaces_the_old_one_and_a_bad_one_does_not() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    mount(
        root,
        &[("a", "a1"), ("b", "b1"), ("hook", WHSEC), ("url", "amqp://u:p1@h"), ("z", "z1")],
    );
    let data = root.join("data").display().to_string();
    let config = Config::from_toml(&format!(
        "broker.url_file = '{data}/url'
         agents = [{{ name = 'a', token_file = '{data}/a', webhook_secret_file = '{data}/hook' }},
                   {{ name = 'b', token_file = '{data}/b' }}, {{ name = 'z', token_file = '{data}/z' }}]"
    ))
    .unwrap();
    tokio::spawn(watch_secret_files(&config));
    let [a, b, z] = &config.agents[..] else { panic!("not three agents") };
    let (hook, password) = (a.webhook_secrets.as_ref(), config.broker.password.as_ref());
    let values = || [&a.token, &b.token, hook.unwrap(), password.unwrap()].map(exposed);

    // `a` is gone, `b` is another's, and `url` names another host. Two changes of `z` span a whole round.
    for marker in ["z2", "z3"] {
        mount(
            root,
            &[("b", "a1"), ("hook", "whsec_!"), ("url", "amqp://u:p2@other"), ("z", marker)],
        );
        eventually("a round", TEST_TIMEOUT, async || exposed(&z.token) == marker).await;
    }
    assert_eq!(values(), ["a1", "b1", WHSEC, "p1"]);

    mount(
        root,
        &[("a", "a2\n"), ("b", "b2"), ("hook", "v1,whsec_AAAA\n"), ("url", "amqp://u:p2@h\n")],
    );
    eventually("the new values", TEST_TIMEOUT, async || {
        values() == ["a2", "b2", "whsec_AAAA", "p2"]
    })
    .await;

    fs::write(root.join("data/a"), "a3").unwrap();
    eventually("a write in place", TEST_TIMEOUT, async || exposed(&a.token) == "a3").await;
}

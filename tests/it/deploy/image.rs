//! Checks the image, the Compose file and the crate's archive without building them.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::helm_release::text;
use super::read;
use crate::support::tools::{in_checkout, stdout_of, tool};

const BASE: &str = "gcr.io/distroless/cc-debian13:nonroot";
/// From the base image's packages libc6, libgcc-s1, libssl3t64, libzstd1 and zlib1g.
const LIBRARIES_OF_BASE: [&str; 7] = [
    "libc.so.6",
    "libm.so.6",
    "libgcc_s.so.1",
    "libssl.so.3",
    "libcrypto.so.3",
    "libzstd.so.1",
    "libz.so.1",
];

#[test]
#[ignore = "needs Linux and readelf"]
fn the_base_image_has_every_library_that_the_binary_needs() {
    assert!(read("deploy/Dockerfile").contains(&format!("\nFROM {BASE}\n")));
    let binary = env!("CARGO_BIN_EXE_relay-bridge");
    let section = stdout_of(Command::new("readelf").args(["--dynamic", binary]));
    let needed = section.lines().filter(|line| line.contains("(NEEDED)"));
    let needed: Vec<_> = needed.map(|line| line.split(['[', ']']).nth(1).unwrap()).collect();
    assert!(needed.contains(&"libc.so.6"), "{section}");
    for library in needed {
        let is_loader = library.starts_with("ld-linux");
        assert!(is_loader || LIBRARIES_OF_BASE.contains(&library), "{library}");
    }
}

#[test]
#[ignore = "needs docker-compose"]
fn each_compose_profile_has_a_broker_a_simulator_a_bridge_and_a_bot() {
    for broker in ["kafka", "nats", "rabbitmq"] {
        let mut compose = tool("docker-compose");
        compose.arg("--file").arg(in_checkout("deploy/compose.yaml"));
        compose.args(["--profile", broker, "config", "--format=json"]);
        let project: Value = serde_json::from_str(&stdout_of(&mut compose)).unwrap();
        let services = project["services"].as_object().unwrap();
        let (bridge, bot) = (format!("{broker}-bridge"), format!("{broker}-bot"));
        assert_eq!(Vec::from_iter(services.keys()), [broker, &bot, &bridge, "sim"]);

        let (settings, bot) = (&services[&bridge]["environment"], &services[&bot]);
        let mut show = Command::new(env!("CARGO_BIN_EXE_relay-bridge"));
        let variables = settings.as_object().unwrap().iter();
        show.env_clear().envs(variables.map(|(name, value)| (name, text(value))));
        stdout_of(show.args(["config", "show"]));
        let url = &bot["environment"]["BROKER_URL"];
        assert_eq!(*url, settings["RELAY_BRIDGE_BROKER__URL"]);
        assert!(text(url).contains(&format!("{broker}:")));
        let script = Path::new(text(&bot["build"]["context"])).join(text(&bot["command"][0]));
        assert!(script.exists(), "{}", script.display());
    }
}

#[test]
#[ignore = "needs cargo"]
fn the_crates_archive_and_the_images_context_hold_all_that_the_build_embeds() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["package", "--list", "--allow-dirty", "--locked"]);
    let archive = stdout_of(cargo.current_dir(in_checkout(".")));
    let context = read(".dockerignore");
    let context = Vec::from_iter(context.lines().filter_map(|line| line.strip_prefix('!')));
    let root = in_checkout(".").canonicalize().unwrap();

    let mut embedded = Vec::new();
    for source in archive.lines().filter(|file| file.ends_with(".rs")) {
        let code = fs::read_to_string(root.join(source)).unwrap();
        for call in ["include_str!(", "include_bytes!("] {
            let paths = code.split(call).skip(1).map(|rest| rest.split('"').nth(1).unwrap());
            embedded.extend(paths.map(|path| root.join(source).with_file_name(path)));
        }
    }
    assert!(!embedded.is_empty());
    for file in embedded {
        let file = file.canonicalize().unwrap();
        let file = file.strip_prefix(&root).unwrap();
        assert!(archive.lines().any(|line| Path::new(line) == file), "{file:?}");
        assert!(context.iter().any(|kept| file.starts_with(kept)), "{file:?}");
    }
}

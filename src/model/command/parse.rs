//! From a broker message's bytes to a [`Command`], or to a reason that a person can act on.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::de::value::MapDeserializer;
use serde_json::value::RawValue;

use super::fields::{ACTIONS, COMMON, Fields, Handles};
use super::{
    Action, Command, Content, Control, Failure, Labels, PathSegment, Reaction, Request,
    SendMessage, SendTarget,
};
use crate::model::dead_letter::truncate_for_header;

pub const MAX_COMMAND_BYTES: usize = 4 * 1024 * 1024;
const MAX_LABEL_BYTES: usize = 1000;
const DEFAULT_LIST_LIMIT: usize = 20;
/// With the longest names, a list still fits in a result.
const MAX_LIST_LIMIT: usize = 100;

type Present<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

/// The labels come even from a command that is refused, so that its author can find the result.
pub fn parse(body: &[u8]) -> (Labels, Result<Command, Failure>) {
    match present_fields(body) {
        Ok(present) => {
            let labels = labels(&present);
            let command = command(&present, &labels);
            (labels, command)
        }
        Err(failure) => (Labels::default(), Err(failure)),
    }
}

fn present_fields(body: &[u8]) -> Result<Present<'_>, Failure> {
    if body.len() > MAX_COMMAND_BYTES {
        let message = format!("{} bytes; the limit is {MAX_COMMAND_BYTES}", body.len());
        return Err(Failure::new("too_large", message));
    }
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let mut present: Present = serde_json::from_slice(body).map_err(|error| {
        let message = format!("a command is one JSON object in UTF-8: {error}");
        Failure::new("invalid_json", message)
    })?;
    // Many languages write their unset fields as one of these.
    present.retain(|_, value| !matches!(value.get(), "null" | r#""""#));
    Ok(present)
}

fn labels(present: &Present) -> Labels {
    let text = |name: &str| {
        let text: String = serde_json::from_str(present.get(name)?.get()).ok()?;
        (text.len() <= MAX_LABEL_BYTES).then_some(text)
    };
    let action = text("action").map_or("send".into(), |name| name.trim().to_lowercase());
    Labels {
        action: Some(action),
        agent: text("agent"),
        conversation_id: text("conversation_id").or_else(|| text("chat_id")),
        batch: text("batch"),
        idempotency_key: text("idempotency_key"),
        correlation_id: text("correlation_id"),
    }
}

fn command(present: &Present, labels: &Labels) -> Result<Command, Failure> {
    let name = labels.action.as_deref().unwrap_or_default();
    check_names(present, name)?;
    let entries = present.iter().map(|(name, value)| (name.as_ref(), *value));
    let fields: Fields =
        serde_path_to_error::deserialize(MapDeserializer::<_, serde_json::Error>::new(entries))
            .map_err(|error| Failure::invalid(format!("`{}`: {}", error.path(), error.inner())))?;
    for (label, value) in [
        ("action", &fields.action),
        ("agent", &fields.agent),
        ("batch", &fields.batch),
        ("idempotency_key", &fields.idempotency_key),
        ("correlation_id", &fields.correlation_id),
    ] {
        if value.as_ref().is_some_and(|text| text.len() > MAX_LABEL_BYTES) {
            let message = format!("`{label}` is longer than {MAX_LABEL_BYTES} bytes");
            return Err(Failure::invalid(message));
        }
    }
    let expires_at = fields.expires_at.as_deref().map(str::parse).transpose();
    let expires_at = expires_at.map_err(|_| {
        Failure::invalid("`expires_at` needs a date, a time and an offset: 2027-01-02T15:04:05Z")
    })?;
    let action = action(name, fields)?;
    Ok(Command { action, expires_at })
}

fn check_names(present: &Present, action: &str) -> Result<(), Failure> {
    let Some((_, own)) = ACTIONS.iter().find(|(name, _)| *name == action) else {
        let known = ACTIONS.iter().map(|(name, _)| *name);
        return Err(Failure::invalid(unknown("action", action, known)));
    };
    let takes = || COMMON.iter().chain(*own).copied();
    let Some(stray) = present.keys().find(|name| !takes().any(|ok| ok == *name)) else {
        return Ok(());
    };
    let stray: &str = stray;
    Err(match ACTIONS.iter().find(|(_, own)| own.contains(&stray)) {
        Some((other, _)) => Failure::invalid(format!(
            "`{stray}` belongs to the action `{other}`, and this command's is `{action}`"
        )),
        None => Failure::new("unknown_field", unknown("field", stray, takes())),
    })
}

fn unknown<'a>(what: &str, written: &str, known: impl Iterator<Item = &'a str>) -> String {
    let written = truncate_for_header(written);
    let lower_case = written.to_lowercase();
    let likeness = |name: &str| strsim::jaro_winkler(&lower_case, name);
    let known: Vec<&str> = known.collect();
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|name| likeness(name) > 0.75) {
        Some(likely) => format!("unknown {what} `{written}`; did you mean `{likely}`?"),
        None => format!("unknown {what} `{written}`; use one of {}", known.join(", ")),
    }
}

fn action(name: &str, fields: Fields) -> Result<Action, Failure> {
    let needs = |field: &str| Failure::invalid(format!("`{name}` needs `{field}`"));
    let conversation = match (&fields.conversation_id, &fields.chat_id) {
        (Some(one), Some(other)) if one != other => {
            return Err(Failure::invalid("`conversation_id` and `chat_id` differ"));
        }
        (one, other) => one.as_ref().or(other.as_ref()),
    };
    // These take any name that `list` shows, which may be several handles.
    if let "cancel" | "list" = name {
        return control(name, conversation, &fields).map(Action::Control);
    }
    let conversation = id("conversation_id", conversation)?;
    let message = id("message_id", fields.message_id.as_ref())?;
    Ok(match name {
        "react" | "unreact" => Action::React(Reaction {
            message: message.ok_or_else(|| needs("message_id"))?,
            emoji: fields.emoji.ok_or_else(|| needs("emoji"))?,
            remove: name == "unreact",
            part_index: fields.part_index,
            part_id: fields.part_id,
        }),
        "typing" | "stop_typing" => Action::Typing {
            conversation: conversation.ok_or_else(|| needs("conversation_id"))?,
            started: name == "typing",
            invocation_id: fields.invocation_id,
        },
        "read" => Action::Read {
            conversation: conversation.ok_or_else(|| needs("conversation_id"))?,
            message,
        },
        "request" => {
            let path = fields.path.ok_or_else(|| needs("path"))?;
            Action::Request(request(fields.method.as_deref(), &path, fields.body)?)
        }
        _ => Action::Send(send(conversation, fields)?),
    })
}

fn control(name: &str, conversation: Option<&String>, fields: &Fields) -> Result<Control, Failure> {
    let limit = fields.limit.unwrap_or(DEFAULT_LIST_LIMIT);
    match (name, conversation, &fields.batch) {
        (_, Some(id), _) if id.len() > MAX_LABEL_BYTES || id.trim() != id => {
            Err(Failure::invalid("`conversation_id` is too long, or has white space around it"))
        }
        ("cancel", None, None) => {
            Err(Failure::invalid("`cancel` needs `batch` or `conversation_id`"))
        }
        ("cancel", ..) => Ok(Control::Cancel),
        _ if limit > MAX_LIST_LIMIT => {
            Err(Failure::invalid(format!("`limit` is {MAX_LIST_LIMIT} at most")))
        }
        _ => Ok(Control::List { limit }),
    }
}

fn id(field: &str, text: Option<&String>) -> Result<Option<PathSegment>, Failure> {
    let not_an_id = || {
        Failure::invalid(format!(
            r"`{field}` is no id: one has at most 255 bytes, no white space and none of /\%?#;"
        ))
    };
    text.map(|text| PathSegment::new(text).ok_or_else(not_an_id)).transpose()
}

fn send(conversation: Option<PathSegment>, fields: Fields) -> Result<SendMessage, Failure> {
    let handles = fields.to.map(|to| match to {
        Handles::One(handle) => vec![handle],
        Handles::Several(handles) => handles,
    });
    let recipient = match (conversation, handles.filter(|handles| !handles.is_empty())) {
        (Some(conversation), None) => SendTarget::Conversation(conversation),
        (None, Some(handles)) if handles.len() > 1 && fields.group != Some(true) => {
            return Err(Failure::invalid(
                "several handles in `to` make one group in which they see each other: \
                 add `\"group\": true`, or send one command each",
            ));
        }
        (None, Some(handles)) => SendTarget::Handles(handles),
        _ => {
            return Err(Failure::invalid("`send` needs either `conversation_id` or `to`"));
        }
    };
    let content = match (fields.text, fields.parts) {
        (Some(text), None) => Content::Text(text),
        (None, Some(parts)) if parts.get().starts_with('[') => Content::Parts(parts),
        (None, Some(_)) => return Err(Failure::invalid("`parts` must be a list")),
        _ => return Err(Failure::invalid("`send` needs either `text` or `parts`")),
    };
    Ok(SendMessage {
        recipient,
        content,
        reply_to: fields.reply_to,
        silent: fields.silent,
        invocation_id: fields.invocation_id,
        fallback_text: fields.fallback_text,
    })
}

fn request(
    method: Option<&str>,
    target: &str,
    body: Option<Box<RawValue>>,
) -> Result<Request, Failure> {
    let method = method.unwrap_or("GET").trim().to_uppercase().parse();
    let (path, query) = match target.split_once('?') {
        Some((path, query)) => (path, Some(query.to_owned())),
        None => (target, None),
    };
    let segments = path.strip_prefix('/').filter(|_| target.len() <= 8192);
    let path = segments.and_then(|path| path.split('/').map(PathSegment::new).collect());
    Ok(Request {
        method: method.map_err(|_| Failure::invalid("`method` is no HTTP method"))?,
        path: path.ok_or_else(|| {
            Failure::invalid(
                "`path` must be a plain path such as /v1/chats?limit=5, of at most 8192 bytes, \
                 with no host, no empty or dotted segment, and no % before the query",
            )
        })?,
        query,
        body,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn refusal(body: impl ToString) -> Failure {
        parse(body.to_string().as_bytes()).1.unwrap_err()
    }

    fn sent(body: &str) -> SendMessage {
        match parse(body.as_bytes()).1.unwrap().action {
            Action::Send(send) => send,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_misspelt_field_is_named_with_the_likely_one() {
        let failure = refusal(json!({"conversationId": "c", "text": "hi"}));
        assert_eq!(failure.code, "unknown_field");
        let expected = "unknown field `conversationId`; did you mean `conversation_id`?";
        assert_eq!(failure.message, expected);
    }

    #[test]
    fn a_field_of_the_wrong_type_is_named() {
        let failure = refusal(json!({"chat_id": "c", "text": 7}));
        assert!(failure.message.starts_with("`text`: invalid type"), "{failure:?}");
    }

    #[test]
    fn a_refused_command_keeps_its_labels() {
        let (labels, command) = parse(br#"{"chat_id":"c","txt":"x","correlation_id":"mine"}"#);
        assert!(command.is_err());
        assert_eq!(labels.correlation_id.as_deref(), Some("mine"));
        assert_eq!(labels.conversation_id.as_deref(), Some("c"));
    }

    #[test]
    fn a_bom_a_line_end_letter_case_and_unset_fields_change_nothing() {
        let body =
            r#"{"action":"Send","chat_id":"c","text":"hi","parts":null,"agent":"","x":null}"#;
        let send = sent(&format!("\u{feff}{body}\r\n"));
        assert!(matches!(send.content, Content::Text(text) if text == "hi"));
    }

    #[test]
    fn parts_are_kept_as_written() {
        let parts = r#"[{"type":"new", "n":1.10,"big":123456789012345678901234567890}]"#;
        let send = sent(&format!(r#"{{"chat_id":"c","parts":{parts}}}"#));
        assert!(matches!(send.content, Content::Parts(kept) if kept.get() == parts));
    }

    #[test]
    fn several_handles_need_the_word_group() {
        assert!(refusal(json!({"to": ["a", "b"], "text": "x"})).message.contains("group"));
        let send = sent(r#"{"to":["a","b"],"group":true,"text":"x"}"#);
        assert!(matches!(send.recipient, SendTarget::Handles(handles) if handles.len() == 2));
    }

    #[test]
    fn a_cancel_never_selects_more_than_it_names() {
        let long = "c".repeat(MAX_LABEL_BYTES + 1);
        for (conversation, batch) in [("", ""), (&long, "sale"), ("c", &long), ("c\r", "")] {
            let cancel = json!({"action": "cancel", "chat_id": conversation, "batch": batch});
            assert_eq!(refusal(cancel).code, "invalid_command");
        }
        assert!(parse(br#"{"action":"cancel","chat_id":"ana bo"}"#).1.is_ok());
    }

    #[test]
    fn a_time_without_an_offset_is_refused() {
        let body = json!({"chat_id": "c", "text": "x", "expires_at": "2027-01-02T15:04:05"});
        assert!(refusal(body).message.contains("offset"));
    }

    #[test]
    fn no_id_or_path_can_leave_its_route() {
        for id in ["..", ".", "a/b", "a%2Fb", "a?b", "a#b", r"a\b", "a\nb", "a b"] {
            assert_eq!(refusal(json!({"chat_id": id, "text": "x"})).code, "invalid_command");
        }
        for path in ["//host/v1", "http://host/", "/v1/chats/../events", "/v1/%65vents", "v1"] {
            assert_eq!(refusal(json!({"action": "request", "path": path})).code, "invalid_command");
        }
    }

    #[test]
    fn every_field_of_the_schema_belongs_to_an_action() {
        let schema = schemars::schema_for!(Fields).to_value();
        let mut described: Vec<_> = schema["properties"].as_object().unwrap().keys().collect();
        let own = ACTIONS.iter().flat_map(|(_, own)| *own);
        let mut accepted: Vec<_> = COMMON.iter().chain(own).collect();
        described.sort();
        accepted.sort();
        accepted.dedup();
        assert_eq!(described, accepted);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_sent_as_written(text in "(?s).+") {
            let send = sent(&json!({"chat_id": "c", "text": text}).to_string());
            prop_assert!(matches!(send.content, Content::Text(kept) if kept == text));
        }

        #[test]
        fn any_bytes_get_a_reason(body: Vec<u8>) {
            prop_assert!(!parse(&body).1.unwrap_err().message.is_empty());
        }
    }
}

//! Finds the text of the message in an event.

use serde::Deserialize;

use crate::util::json::Loose;

/// Reads the envelope of any API version. A part that is not text shows as `[its type]`.
pub fn message_text(envelope: &[u8]) -> Option<String> {
    /// The fields that are read at any depth of the envelope.
    #[derive(Default, Deserialize)]
    #[serde(default, bound(deserialize = "'de: 'a"))]
    struct EnvelopeNode<'a> {
        data: Loose<'a>,
        message: Loose<'a>,
        parts: Loose<'a>,
        r#type: Loose<'a>,
        value: Loose<'a>,
        text: Loose<'a>,
    }

    let data: EnvelopeNode = serde_json::from_slice::<EnvelopeNode>(envelope).ok()?.data.object();
    let nested = || data.message.object::<EnvelopeNode>().parts.read();
    let parts: Vec<Loose> = data.parts.read().or_else(nested)?;
    let words = parts.into_iter().filter_map(|part| {
        let part: EnvelopeNode = part.object();
        match part.r#type.text()?.as_str() {
            "text" => part.value.text().or_else(|| part.text.text()),
            other => Some(format!("[{other}]")),
        }
    });
    Some(words.collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_text_is_found_in_both_shapes_of_message() {
        for data in [
            json!({"parts": [{"type": "text", "value": "hi"}, {"type": "media"}]}),
            json!({"message": {"parts": [{"type": "text", "text": "hi"}, 7, {"type": "media"}]}}),
        ] {
            let envelope = json!({"data": data}).to_string();
            assert_eq!(message_text(envelope.as_bytes()).unwrap(), "hi [media]");
        }
    }
}

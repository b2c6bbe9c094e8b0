//! Removes from incoming messages the properties that lapin cannot parse.
//!
//! RabbitMQ passes on a binary `correlation_id`, and headers that outgrow a frame. lapin answers
//! either by ending the connection, so one such command would come back to end every session.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};
use lapin::protocol::constants::{
    FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_HEARTBEAT, FRAME_METHOD,
};
use lapin::types::parsing::parse_field_table;

/// The bytes of a frame's type, channel and size.
const PREAMBLE: usize = 7;
/// The bytes of a content header's class, weight and body size.
const BEFORE_FLAGS: usize = 12;
/// lapin takes frames of 128 KiB, and the other properties need room too.
const MAX_TABLE_SIZE: usize = 124 * 1024;
const MAX_FRAME_SIZE: usize = 16 * 1024 * 1024;

#[derive(Clone, Copy)]
enum PropertyType {
    Text,
    Table,
    Bytes(usize),
}

/// In the order of their flags, from `content_type` to `cluster_id`.
#[rustfmt::skip]
const PROPERTIES: [PropertyType; 14] = {
    use PropertyType::{Bytes, Table, Text};
    [Text, Text, Table, Bytes(1), Bytes(1), Text, Text, Text, Text, Bytes(8), Text, Text, Text, Text]
};

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for S {}

pub struct FrameSanitizer {
    inner: Box<dyn ByteStream>,
    received: BytesMut,
    sanitized: BytesMut,
}

impl FrameSanitizer {
    pub fn new(inner: impl ByteStream + 'static) -> Self {
        Self { inner: Box::new(inner), received: BytesMut::new(), sanitized: BytesMut::new() }
    }
}

/// Takes the first frame, once it is whole. What is not AMQP is left for lapin to refuse.
fn next_frame(received: &mut BytesMut) -> Option<BytesMut> {
    let &[kind, high, low, size @ ..] = received.first_chunk::<PREAMBLE>()?;
    let size = u32::from_be_bytes(size) as usize;
    let known = [FRAME_METHOD, FRAME_HEADER, FRAME_BODY, FRAME_HEARTBEAT].contains(&kind);
    if !known || size > MAX_FRAME_SIZE {
        return Some(received.split());
    }
    let payload = received.get(PREAMBLE..=PREAMBLE + size)?.split_last()?.1;
    let readable = (kind == FRAME_HEADER).then(|| readable_part(payload));
    let mut frame = received.split_to(PREAMBLE + size + 1);
    if let Some(payload) = readable.flatten().filter(|payload| payload.len() < size) {
        frame.clear();
        frame.put_slice(&[kind, high, low]);
        frame.put_u32(payload.len() as u32);
        frame.put_slice(&payload);
        frame.put_u8(FRAME_END);
    }
    Some(frame)
}

/// A content header without its unreadable properties.
fn readable_part(header: &[u8]) -> Option<Vec<u8>> {
    let (start, mut rest) = header.split_at_checked(BEFORE_FLAGS)?;
    let mut flags = rest.try_get_u16().ok()?;
    let mut kept = Vec::with_capacity(rest.len());
    for (index, property) in PROPERTIES.into_iter().enumerate() {
        let flag = 0x8000 >> index;
        if flags & flag == 0 {
            continue;
        }
        let length = match property {
            PropertyType::Text => 1 + usize::from(*rest.first()?),
            PropertyType::Table => 4 + u32::from_be_bytes(*rest.first_chunk()?) as usize,
            PropertyType::Bytes(length) => length,
        };
        let value = rest.split_off(..length)?;
        let readable = match property {
            PropertyType::Text => str::from_utf8(value.get(1..)?).is_ok(),
            PropertyType::Table => length <= MAX_TABLE_SIZE && parse_field_table(value).is_ok(),
            PropertyType::Bytes(_) => true,
        };
        if readable {
            kept.extend_from_slice(value);
        } else {
            flags &= !flag;
        }
    }
    Some([start, &flags.to_be_bytes(), &kept].concat())
}

impl AsyncRead for FrameSanitizer {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        while this.sanitized.is_empty() {
            let read = ready!(Pin::new(&mut this.inner).poll_read(context, buffer))?;
            if read == 0 {
                return Poll::Ready(Ok(0));
            }
            this.received.extend_from_slice(&buffer[..read]);
            while let Some(frame) = next_frame(&mut this.received) {
                this.sanitized.unsplit(frame);
            }
        }
        let length = buffer.len().min(this.sanitized.len());
        this.sanitized.copy_to_slice(&mut buffer[..length]);
        Poll::Ready(Ok(length))
    }
}

impl AsyncWrite for FrameSanitizer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(context, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_close(context)
    }
}

#[cfg(test)]
mod tests {
    use lapin::protocol::basic::parse_properties;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn header_frame(properties: &[u8]) -> Vec<u8> {
        let size = (BEFORE_FLAGS + properties.len()) as u32;
        let preamble = [&[FRAME_HEADER, 0, 1][..], &size.to_be_bytes()].concat();
        [&preamble[..], &[0; BEFORE_FLAGS], properties, &[FRAME_END]].concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_unreadable_property_is_lost(id in vec(any::<u8>(), 0..3), cut in 0..20usize) {
            let correlation_and_reply_to = [&[0x06, 0, id.len() as u8][..], &id, b"\x02me"].concat();
            let frame = header_frame(&correlation_and_reply_to);
            let mut received = BytesMut::from(&frame[..cut]);
            prop_assert!(next_frame(&mut received).is_none());
            received.extend_from_slice(&frame[cut..]);

            let sanitized = next_frame(&mut received).unwrap();
            let (rest, found) = parse_properties(&sanitized[PREAMBLE + BEFORE_FLAGS..]).unwrap();
            prop_assert_eq!(rest, [FRAME_END]);
            prop_assert_eq!(found.reply_to().as_ref().unwrap().as_str(), "me");
            let found = found.correlation_id().as_ref().map(|id| id.as_str());
            prop_assert_eq!(found, str::from_utf8(&id).ok());
        }

        #[test]
        fn any_header_is_passed_on(properties in vec(prop_oneof![0..4u8, any::<u8>()], 0..60)) {
            let mut received = BytesMut::from(&header_frame(&properties)[..]);
            prop_assert!(next_frame(&mut received).is_some() && received.is_empty());
        }
    }
}

//! The librdkafka calls that the `rdkafka` crate lacks. The only unsafe code in the bridge.
#![expect(unsafe_code)]

use std::ffi::{CString, c_int};
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka_sys::bindings::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET as SET;
use rdkafka_sys::bindings::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC as TOPIC;
use rdkafka_sys::bindings::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_INCREMENTALALTERCONFIGS as ALTER;
use rdkafka_sys::bindings::*;

/// A non-null pointer from librdkafka, and the function that frees it.
struct NativePtr<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> NativePtr<T> {
    fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> KafkaResult<Self> {
        let owned = (!pointer.is_null()).then(|| Self(pointer, destroy));
        owned.ok_or(KafkaError::AdminOp(Code::Fail))
    }
}

impl<T> Drop for NativePtr<T> {
    fn drop(&mut self) {
        // SAFETY: nothing else frees the pointer.
        unsafe { self.1(self.0) }
    }
}

fn check_code(code: rd_kafka_resp_err_t) -> KafkaResult<()> {
    match code.into() {
        Code::NoError => Ok(()),
        code => Err(KafkaError::AdminOp(code)),
    }
}

/// Changes only the given settings, with IncrementalAlterConfigs. The crate's `alter_configs`
/// would reset all the others. Blocks for up to `timeout`.
pub fn set_topic_settings(
    client: &Client<impl ClientContext>,
    topic: &str,
    settings: &[(&str, String)],
    validate_only: bool,
    timeout: Duration,
) -> KafkaResult<()> {
    let (kafka, topic) = (client.native_ptr(), CString::new(topic)?);
    let timeout = timeout.as_millis().try_into().unwrap_or(c_int::MAX);
    let mut text = [0; 256];
    let (text, room) = (text.as_mut_ptr(), text.len());
    // SAFETY: `client` outlives the call, librdkafka copies the strings, options and resource, and
    // the answer's parts are read while the answer lives.
    unsafe {
        let resource = rd_kafka_ConfigResource_new(TOPIC, topic.as_ptr());
        let mut resource = NativePtr::new(resource, rd_kafka_ConfigResource_destroy)?;
        for (name, value) in settings {
            let (name, value) = (CString::new(*name)?, CString::new(value.as_str())?);
            let (name, value) = (name.as_ptr(), value.as_ptr());
            let error =
                rd_kafka_ConfigResource_add_incremental_config(resource.0, name, SET, value);
            if let Ok(error) = NativePtr::new(error, rd_kafka_error_destroy) {
                check_code(rd_kafka_error_code(error.0))?;
            }
        }
        let options = rd_kafka_AdminOptions_new(kafka, ALTER);
        let options = NativePtr::new(options, rd_kafka_AdminOptions_destroy)?;
        check_code(rd_kafka_AdminOptions_set_request_timeout(options.0, timeout, text, room))?;
        let validate_only = validate_only.into();
        check_code(rd_kafka_AdminOptions_set_validate_only(options.0, validate_only, text, room))?;

        let queue = NativePtr::new(rd_kafka_queue_new(kafka), rd_kafka_queue_destroy)?;
        rd_kafka_IncrementalAlterConfigs(kafka, &raw mut resource.0, 1, options.0, queue.0);
        // This wait needs no timeout, because the request's own timeout arrives as an answer.
        let answer = NativePtr::new(rd_kafka_queue_poll(queue.0, -1), rd_kafka_event_destroy)?;
        check_code(rd_kafka_event_error(answer.0))?;
        let result = rd_kafka_event_IncrementalAlterConfigs_result(answer.0);
        let mut count = 0;
        match rd_kafka_IncrementalAlterConfigs_result_resources(result, &raw mut count) {
            resources if count == 1 => check_code(rd_kafka_ConfigResource_error(*resources)),
            _ => Err(KafkaError::AdminOp(Code::BadMessage)),
        }
    }
}

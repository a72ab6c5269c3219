//! What each protocol calls an error.

use axum::http::StatusCode;
use freshet_core::{Cause, Error, ErrorKind};
use tonic::Code;

/// After so many seconds, a request that was refused for now may be sent again.
pub const RETRY_AFTER: u64 = 5;

pub struct Status {
    pub http: StatusCode,
    pub grpc: Code,
    pub sqlstate: &'static str,
}

pub fn of(error: &Error) -> Status {
    let (http, grpc, sqlstate) = match (error.cause(), error.kind()) {
        (Some(Cause::Syntax), _) => (StatusCode::BAD_REQUEST, Code::InvalidArgument, "42601"),
        (Some(Cause::Missing), _) => (StatusCode::NOT_FOUND, Code::NotFound, "42P01"),
        (Some(Cause::Conflict | Cause::Fenced), _) => {
            (StatusCode::CONFLICT, Code::FailedPrecondition, "55000")
        }
        (Some(Cause::Unknown), _) => (StatusCode::UNAUTHORIZED, Code::Unauthenticated, "28P01"),
        (Some(Cause::Denied), _) => (StatusCode::FORBIDDEN, Code::PermissionDenied, "42501"),
        (Some(Cause::TooLarge), _) => (StatusCode::PAYLOAD_TOO_LARGE, Code::OutOfRange, "54000"),
        (Some(Cause::Overloaded), _) => {
            (StatusCode::TOO_MANY_REQUESTS, Code::ResourceExhausted, "53300")
        }
        (Some(Cause::Paused), _) => (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, "57P03"),
        (Some(Cause::Cancelled), _) | (_, ErrorKind::Closed) => {
            (StatusCode::CONFLICT, Code::Cancelled, "57014")
        }
        (Some(Cause::TimedOut), _) => {
            (StatusCode::REQUEST_TIMEOUT, Code::DeadlineExceeded, "57014")
        }
        (None, ErrorKind::Invalid) => (StatusCode::BAD_REQUEST, Code::InvalidArgument, "42000"),
        (None, ErrorKind::Data | ErrorKind::Failed) | (Some(Cause::Broken), _) => {
            (StatusCode::UNPROCESSABLE_ENTITY, Code::FailedPrecondition, "22000")
        }
        (None, ErrorKind::Unavailable) => {
            (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, "58000")
        }
        (None, ErrorKind::Internal) => (StatusCode::INTERNAL_SERVER_ERROR, Code::Internal, "XX000"),
    };
    Status { http, grpc, sqlstate }
}

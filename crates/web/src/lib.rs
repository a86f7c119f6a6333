//! The HTTP API and the status page.

use std::{io, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{Html, IntoResponse},
    routing::get,
};
use ropeway_core::{
    log::{Backlog, Log, STORE_READER},
    status::Monitor,
};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// What the API reports on.
#[derive(Clone)]
pub struct Api {
    pub monitor: Arc<Monitor>,
    pub log: Arc<dyn Log>,
    /// Cancelled when the instance stops taking messages. The API goes on answering while it drains.
    pub stopping: CancellationToken,
}

impl Api {
    /// Answers until it is dropped. Start it once every other listener is open: `/readyz` relies on that.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let routes = Router::new()
            .route("/", get(Html(include_str!("status.html"))))
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readiness))
            .route("/api/v1/status", get(status))
            .route("/api/v1/connections/{*client}", get(connection));
        axum::serve(listener, routes.with_state(self)).await
    }

    fn backlog(&self) -> Option<Backlog> {
        self.log.backlog(STORE_READER)
    }
}

async fn readiness(State(api): State<Api>) -> impl IntoResponse {
    if api.stopping.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else if api.backlog().is_none() {
        (StatusCode::SERVICE_UNAVAILABLE, "the backlog is not known yet\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn connection(State(api): State<Api>, Path(client): Path<String>) -> impl IntoResponse {
    api.monitor.connection(&client).map(Json).ok_or((StatusCode::NOT_FOUND, "no such client is connected\n"))
}

async fn status(State(api): State<Api>) -> Json<Value> {
    let backlog = api.backlog();
    let mut status = json!(api.monitor.status(backlog.unwrap_or_default()));
    // The alarms say why it is unknown; a zero would say that all is well.
    if backlog.is_none() {
        status["backlog"] = Value::Null;
    }
    Json(status)
}

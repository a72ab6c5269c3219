//! A subscription as a feed. Each connection makes it anew, and so begins with every variable's present value.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use freshet_core::{Error, Result};
use freshet_messages::{Feed, Intake, Keeping, Message, Metadata, refuse};
use opcua::client::{MonitoredItemMap, OnSubscriptionNotificationCore};
use opcua::types::{
    AttributeId, DataChangeFilter, DataChangeNotification, DataChangeTrigger, ExtensionObject,
    MonitoredItemCreateRequest, MonitoringMode, MonitoringParameters, NodeId, NotificationMessage,
    ReadValueId, StatusChangeNotification, StatusCode, TimestampsToReturn, Variant,
};

use crate::nodes::NODES_AT_ONCE;
use crate::options::{Deadband, TableOptions, all};
use crate::session::{Server, Session, explain};
use crate::values;

const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);
const QUEUE_SIZE: u32 = 100;
/// In one notification, and how many of those wait to be taken.
const MAX_CHANGES: (u32, usize) = (2000, 256);

pub struct Subscription {
    server: Server,
    options: TableOptions,
}

struct Variable {
    id: NodeId,
    /// As it is listed, or else as the server spells it.
    node: String,
    name: String,
    is_listed: bool,
}

/// One that finds no room leaves a hole in the sequence numbers.
struct Forward(futures::channel::mpsc::Sender<NotificationMessage>);

impl OnSubscriptionNotificationCore for Forward {
    fn on_subscription_notification(
        &mut self,
        notification: NotificationMessage,
        _: MonitoredItemMap<'_>,
    ) {
        _ = self.0.try_send(notification);
    }
}

impl Subscription {
    pub fn new(server: Server, options: TableOptions) -> Result<Self> {
        refuse([(options.node_column.is_some(), "a table with `node_column` can only be written")])
            .map(|()| Self { server, options })
    }

    async fn variables(&self, session: &Session) -> Result<Vec<Variable>> {
        let mut found = Vec::new();
        for listed in all(&self.options.nodes).chunks(NODES_AT_ONCE) {
            let ids = listed.iter().map(|it| session.node(it)).collect::<Result<Vec<_>>>()?;
            let names = session
                .read(&Vec::from_iter(
                    ids.iter().map(|it| ReadValueId::new(it.clone(), AttributeId::BrowseName)),
                ))
                .await?;
            for ((node, id), name) in listed.iter().zip(ids).zip(names) {
                let name = if let Some(Variant::QualifiedName(it)) = name.value {
                    it.name.to_string()
                } else {
                    node.clone()
                };
                found.push(Variable { id, node: node.clone(), name, is_listed: true });
            }
        }
        for root in all(&self.options.browse) {
            let below = session.variables_below(session.node(root)?).await?;
            found.extend(below.into_iter().map(|(id, name)| Variable {
                node: id.to_string(),
                id,
                name,
                is_listed: false,
            }));
        }
        let mut seen = HashSet::new();
        found.retain(|it| seen.insert(it.id.clone()));
        refuse([(found.is_empty(), "option `browse`: there is no variable below it")])
            .map(|()| found)
    }

    fn request(
        &self,
        place: usize,
        variable: &Variable,
        has_deadband: bool,
    ) -> MonitoredItemCreateRequest {
        let TableOptions { sampling_interval, queue_size, deadband, deadband_type, .. } =
            self.options;
        let filter = |deadband_value| DataChangeFilter {
            trigger: DataChangeTrigger::StatusValue,
            deadband_type: deadband_type.unwrap_or(Deadband::Absolute) as u32,
            deadband_value,
        };
        let parameters = MonitoringParameters {
            client_handle: place as u32 + 1,
            sampling_interval: sampling_interval.map_or(-1.0, |it| it.0.as_secs_f64() * 1000.0),
            filter: deadband
                .filter(|_| has_deadband)
                .map_or(ExtensionObject::null(), |it| ExtensionObject::from_message(filter(it))),
            // In a queue of one, a change replaces the last without a sign.
            queue_size: queue_size.unwrap_or(QUEUE_SIZE),
            discard_oldest: true,
        };
        MonitoredItemCreateRequest::new(
            variable.id.clone().into(),
            MonitoringMode::Reporting,
            parameters,
        )
    }

    /// Gives the places of the variables that are watched.
    async fn monitor(
        &self,
        session: &Session,
        subscription: u32,
        variables: &[Variable],
        intake: &mut Intake,
    ) -> Result<HashSet<usize>> {
        let (mut watched, mut left) =
            (HashSet::new(), Vec::from_iter((0..variables.len()).rev().map(|it| (it, true))));
        while !left.is_empty() {
            let some = left.split_off(left.len().saturating_sub(NODES_AT_ONCE));
            let requests =
                some.iter().map(|it| self.request(it.0, &variables[it.0], it.1)).collect();
            let results = session
                .ask(session.client.create_monitored_items(
                    subscription,
                    TimestampsToReturn::Both,
                    requests,
                ))
                .await?;
            for ((place, has_deadband), created) in some.into_iter().zip(results) {
                match (created.result.status_code, &variables[place]) {
                    (status, _) if !status.is_bad() => drop(watched.insert(place)),
                    // It is no number.
                    (StatusCode::BadFilterNotAllowed, _) if has_deadband => {
                        left.push((place, false))
                    }
                    (status, Variable { is_listed: true, node, .. }) => {
                        return Err(explain(status).context(node));
                    }
                    (status, Variable { node, .. }) => {
                        intake.gap(format!("{node} can't be read: {}", explain(status)))?
                    }
                }
            }
        }
        Ok(watched)
    }
}

#[async_trait]
impl Feed for Subscription {
    fn describe(&self) -> String {
        let (listed, browsed) = (all(&self.options.nodes), all(&self.options.browse));
        let first = listed.first().or(browsed.first()).map_or("", String::as_str);
        format!(
            "OPC UA's {first}{}",
            if browsed.is_empty() && listed.len() == 1 { "" } else { " and more" }
        )
    }

    fn keeping(&self) -> Keeping {
        Keeping::Forgets
    }

    fn metadata(&self) -> &'static [(&'static str, Metadata)] {
        &[("timestamp", Metadata::Timestamp), ("offset", Metadata::Offset)]
    }

    async fn read(&self, intake: &mut Intake) -> Result<()> {
        let (session, interval) = (
            self.server.connect().await?,
            self.options.publish_interval.map_or(PUBLISH_INTERVAL, |it| it.0),
        );
        let variables = self.variables(&session).await?;
        // None is taken until all are watched, and each request for that may bring one of present values.
        let (sender, mut notifications) =
            futures::channel::mpsc::channel(MAX_CHANGES.1 + variables.len() / NODES_AT_ONCE);
        let keep_alive = (self.server.net.timeout / 2).div_duration_f64(interval).ceil() as u32;
        let subscription = session
            .ask(session.client.create_subscription(
                interval,
                keep_alive * 6,
                keep_alive,
                MAX_CHANGES.0,
                0,
                true,
                Forward(sender),
            ))
            .await?;
        let mut awaited = self.monitor(&session, subscription, &variables, intake).await?;
        intake.connected(false).await?;
        let revised = session
            .client
            .subscription_state()
            .lock()
            .get(subscription)
            .map(|it| it.publishing_interval() * it.max_keep_alive_count());
        let patience = revised.unwrap_or_default() + self.server.net.timeout;
        let (mut expected, mut gained_at, mut heard_at) = (1, Instant::now(), Instant::now());
        loop {
            let (mut overflows, missing) = (BTreeMap::<usize, u64>::new(), awaited.len());
            let take = |intake: &mut Intake, notification: NotificationMessage| {
                // A keep-alive has the number of the next notification.
                let (number, data) = (
                    notification.sequence_number,
                    notification.notification_data.unwrap_or_default(),
                );
                if number > expected {
                    intake.gap(format!(
                        "{} of the server's notifications were lost",
                        number - expected
                    ))?;
                }
                expected = number.checked_add(u32::from(!data.is_empty())).unwrap_or(1);
                if let Some(change) =
                    data.iter().find_map(|it| it.inner_as::<StatusChangeNotification>())
                {
                    return Err(Error::unavailable(format!(
                        "the subscription has ended: {}",
                        explain(change.status)
                    )));
                }
                for change in data
                    .iter()
                    .filter_map(|it| {
                        it.inner_as::<DataChangeNotification>()?.monitored_items.as_ref()
                    })
                    .flatten()
                {
                    let place = (change.client_handle as usize).wrapping_sub(1);
                    let Some(Variable { node, name, .. }) = variables.get(place) else { continue };
                    let (row, flaw) = values::row(node, name, &change.value);
                    intake.push(Message {
                        address: node,
                        value: Some(&row),
                        flaw,
                        ..Message::default()
                    });
                    awaited.remove(&place);
                    if change.value.status.is_some_and(|it| it.overflow()) {
                        *overflows.entry(place).or_default() += 1;
                    }
                }
                Ok(())
            };
            if intake.gather(&mut notifications, take).await? > 0 {
                heard_at = Instant::now();
            } else if heard_at.elapsed() > patience {
                return Err(Error::unavailable("the subscription has fallen silent"));
            }
            if let Some((first, _)) = overflows.first_key_value() {
                let (count, node, others) =
                    (overflows.values().sum::<u64>(), &variables[*first].node, overflows.len() - 1);
                intake.gap(format!("overflows of the server's queues: {count}, of {node} and {others} other nodes; raise `queue_size`"))?;
                intake.flush().await?;
            }
            session.check()?;
            // Many variables' present values may take longer than any timeout to come.
            if awaited.len() < missing {
                gained_at = Instant::now();
            }
            if awaited.is_empty() || gained_at.elapsed() > self.server.net.timeout + interval {
                intake.caught_up().await?;
            }
        }
    }
}

//! The CustomResourceDefinitions, made from the types that are read and written.

use llmgw_controller_core::{Model, Pool, Team};
use llmgw_fleet::pod::{GROUP, VERSION};
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    objects::Kind,
    status::{ModelStatus, NodeStatus, PoolStatus, ReplicaSpec, ReplicaStatus},
    teams::TeamStatus,
};

const STATE: &str = r#".status.conditions[?(@.type=="Ready")].reason"#;
const MESSAGE: &str = r#".status.conditions[?(@.type=="Ready")].message"#;

/// A column's name, type and path.
type Column = (&'static str, &'static str, &'static str);

/// Returns all CustomResourceDefinitions as a stream of YAML documents.
pub fn definitions() -> String {
    let document = |definition: Value| format!("---\n{}", serde_saphyr::to_string(&definition).unwrap_or_default());
    [model(), pool(), team(), replica(), gpu_node()].map(document).concat()
}

fn model() -> Value {
    let description = "A model that llmgw serves, and the ways in which it may run it.";
    let columns = [
        ("Served As", "string", ".status.servedName"),
        ("Status", "string", STATE),
        ("Desired", "integer", ".status.desiredReplicas"),
        ("Ready", "integer", ".status.readyReplicas"),
        ("Up-to-date", "integer", ".status.updatedReplicas"),
    ];
    let spec = Some(Model::spec_schema(generator()));
    let mut model = define(Kind::Model, "llmmodel", description, spec, schema::<ModelStatus>(), &columns);
    let version = &mut model["spec"]["versions"][0];
    version["schema"]["openAPIV3Schema"]["required"] = json!(["spec"]);
    version["subresources"]["scale"] = json!({
        "specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas", "labelSelectorPath": ".status.selector",
    });
    model
}

fn pool() -> Value {
    let description = "Hardware that is granted to llmgw. Nothing outside a Pool is used.";
    let columns = [
        ("Class", "string", ".spec.gpuClass"),
        ("Fabric", "string", ".spec.fabric.name"),
        ("Status", "string", STATE),
        ("Nodes", "integer", ".status.nodes"),
        ("GPUs", "integer", ".status.gpus"),
        ("Free", "integer", ".status.freeGpus"),
    ];
    define(Kind::Pool, "llmpool", description, Some(Pool::spec_schema(generator())), schema::<PoolStatus>(), &columns)
}

fn team() -> Value {
    let description = "A team, with its limits, projects, groups and service accounts. Deleting it revokes its keys, and keeps its usage.";
    let columns = [("Path", "string", ".status.path"), ("Status", "string", STATE)];
    let mut team = define(
        Kind::Team,
        "llmteam",
        description,
        Some(Team::spec_schema(generator())),
        schema::<TeamStatus>(),
        &columns,
    );
    team["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["required"] = json!(["spec"]);
    team
}

fn replica() -> Value {
    let description = "One running copy of a Model, with a pod on each of its nodes. The controller writes it; delete one to have it replaced.";
    let columns = [
        ("Model", "string", ".spec.model"),
        ("Profile", "string", ".spec.profile"),
        ("Status", "string", ".status.state"),
        ("Up-to-date", "boolean", ".status.upToDate"),
        ("Pool", "string", ".spec.pool"),
        ("Nodes", "string", ".spec.nodes"),
    ];
    define(Kind::Replica, "llmreplica", description, Some(schema::<ReplicaSpec>()), schema::<ReplicaStatus>(), &columns)
}

fn gpu_node() -> Value {
    let description = "The GPUs and RDMA ports of the Node of the same name. The controller writes it.";
    let columns = [
        ("Status", "string", ".status.state"),
        ("GPUs", "string", ".status.classes"),
        ("Free", "integer", ".status.freeGpus"),
        ("Fabrics", "string", ".status.fabrics"),
        ("Pools", "string", ".status.pools"),
    ];
    define(Kind::GpuNode, "llmnode", description, None, schema::<NodeStatus>(), &columns)
}

fn define(
    kind: Kind,
    short_name: &str,
    description: &str,
    spec: Option<Schema>,
    status: Schema,
    columns: &[Column],
) -> Value {
    let resource = kind.resource();
    let mut properties =
        json!({"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}});
    for (name, schema) in spec.map(|spec| ("spec", spec)).into_iter().chain([("status", status)]) {
        properties[name] = schema.to_value();
        make_structural(&mut properties[name]);
    }
    let conditions = &mut properties["status"]["properties"]["conditions"];
    conditions["x-kubernetes-list-type"] = "map".into();
    conditions["x-kubernetes-list-map-keys"] = json!(["type"]);
    let column = |(name, r#type, path): &Column| json!({"name": name, "type": r#type, "jsonPath": path});
    let mut columns =
        Vec::from_iter(columns.iter().chain([&("Age", "date", ".metadata.creationTimestamp")]).map(column));
    columns.push(json!({"name": "Message", "type": "string", "jsonPath": MESSAGE, "priority": 1}));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        // Helm must keep the CRD on uninstall, since deleting it would delete all the users' resources of its kind.
        "metadata": {"name": format!("{}.{GROUP}", resource.plural), "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": if matches!(kind, Kind::Model | Kind::Replica) { "Namespaced" } else { "Cluster" },
            "names": {
                "kind": resource.kind,
                "singular": resource.kind.to_lowercase(),
                "plural": resource.plural,
                "shortNames": [short_name],
                "categories": ["llmgw"],
            },
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                // The controller's own kinds have no status subresource, so that one call writes both spec and status.
                "subresources": if kind.is_user_owned() { json!({"status": {}}) } else { json!({}) },
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": {"description": description, "type": "object", "properties": properties}},
            }],
        },
    })
}

fn generator() -> SchemaGenerator {
    let mut settings = SchemaSettings::draft07();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings.into()
}

fn schema<T: JsonSchema>() -> Schema {
    generator().into_root_schema_for::<T>()
}

/// Rewrites a JSON Schema as a Kubernetes structural schema. Each field must have a single type, and the API server
/// drops nulls and unknown fields by itself.
fn make_structural(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else { return };
    if let Some(Value::Object(inner)) =
        fields.shift_remove("anyOf").and_then(|mut choices| Some(choices.get_mut(0)?.take()))
    {
        for (key, value) in inner {
            fields.entry(key).or_insert(value);
        }
    }
    fields.retain(|key, value| match key.as_str() {
        "title" | "default" => false,
        "additionalProperties" => value.is_object(),
        "format" => value == "date-time",
        _ => true,
    });
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("type", types @ Value::Array(_)) => *types = types[0].take(),
            ("enum", Value::Array(choices)) => choices.retain(|choice| !choice.is_null()),
            ("properties", Value::Object(properties)) => {
                for property in properties.values_mut() {
                    make_structural(property);
                }
            }
            ("items" | "additionalProperties", inner) => make_structural(inner),
            _ => {}
        }
    }
}

"""Reads Provisions with the official Python client, and prints what it sees.

Arguments: a kubeconfig, the API group and a namespace.
"""

import sys

from kubernetes import client, config, dynamic, watch

kubeconfig, group, namespace = sys.argv[1:]
api_client = config.new_client_from_config(kubeconfig)
objects = client.CustomObjectsApi(api_client)
where = (group, "v1alpha1", namespace, "provisions")


def show(*words):
    print(*words, flush=True)


page = objects.list_namespaced_custom_object(*where, limit=1)
rest = objects.list_namespaced_custom_object(*where, _continue=page["metadata"]["continue"])
show("pages", *([row["metadata"]["name"] for row in p["items"]] for p in (page, rest)))

discovered = dynamic.DynamicClient(api_client).resources
provisions = discovered.get(api_version=f"{group}/v1alpha1", kind="Provision")
show("dynamic", provisions.get(name="a", namespace=namespace).status.reason)

try:
    objects.get_namespaced_custom_object(*where, "absent")
except client.ApiException as error:
    show("absent", error.status)

version = page["metadata"]["resourceVersion"]
events = watch.Watch().stream(objects.list_namespaced_custom_object, *where, resource_version=version)
for event in events:
    show(event["type"], event["object"]["metadata"]["name"])
    if event["type"] == "DELETED":
        break

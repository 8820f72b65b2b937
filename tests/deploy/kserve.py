"""The pod that KServe makes of the runtime and the example that uses it."""

import yaml

from tests.deploy.chart import container
from tests.deploy.programs import DEPLOY


def predictor_template():
    runtime = yaml.safe_load((DEPLOY / "kserve/serving-runtime.yaml").read_text())
    service = yaml.safe_load((DEPLOY / "kserve/inference-service.yaml").read_text())
    predictor = service["spec"]["predictor"]
    model = predictor.pop("model")
    assert model.pop("runtime") == runtime["metadata"]["name"]
    formats = [each["name"] for each in runtime["spec"]["supportedModelFormats"]]
    assert model.pop("modelFormat")["name"] in formats
    claim = model.pop("storageUri").split("/")[2]

    server = container(runtime) | model | {"env": container(runtime)["env"] + model["env"]}
    name = service["metadata"]["name"]
    server["command"] = [word.replace("{{.Name}}", name) for word in server["command"]]
    server["volumeMounts"].append({"name": "model", "mountPath": "/mnt/models", "readOnly": True})
    volume = {"name": "model", "persistentVolumeClaim": {"claimName": claim}}
    return {
        "metadata": {"annotations": runtime["spec"]["annotations"]},
        "spec": predictor
        | {"containers": [server], "volumes": [*runtime["spec"]["volumes"], volume]},
    }

"""Converts XGBoost's and LightGBM's models with onnxmltools' defaults."""

import json

import numpy as np
import onnxruntime
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import load_wine
from xgboost import XGBClassifier, XGBRegressor

features, classes = load_wine(return_X_y=True)
features = features.astype(np.float32)
features[::9, 6] = np.nan
types = [("input", FloatTensorType([None, features.shape[1]]))]

result = {}
for name, estimator, target, convert in [
    ("XGBoost, 3 classes", XGBClassifier(n_estimators=30), classes, convert_xgboost),
    ("XGBoost, 2 classes", XGBClassifier(n_estimators=30), classes % 2, convert_xgboost),
    ("XGBoost, regression", XGBRegressor(n_estimators=30), classes, convert_xgboost),
    ("LightGBM, 3 classes", LGBMClassifier(n_estimators=30), classes, convert_lightgbm),
    ("LightGBM, 2 classes", LGBMClassifier(n_estimators=30), classes % 2, convert_lightgbm),
    ("LightGBM, regression", LGBMRegressor(n_estimators=30), classes, convert_lightgbm),
]:
    model = convert(estimator.fit(features[::2], target[::2]), initial_types=types)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = session.run(None, {"input": features[1::2]})
    for output, rows in zip(session.get_outputs(), values, strict=True):
        is_maps = output.type.startswith("seq(map")
        result[f"{name}: {output.name}"] = (
            [list(row.values()) for row in rows] if is_maps else rows.tolist()
        )
print(json.dumps(result))

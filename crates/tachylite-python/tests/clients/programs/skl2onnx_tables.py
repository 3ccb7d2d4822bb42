"""Converts scikit-learn pipelines with skl2onnx's defaults, and feeds them arrays, a pandas
table and a dict."""

import json

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

iris = load_iris(as_frame=True)
table = iris.data.astype(np.float32).set_axis(["a", "b", "c", "d"], axis="columns")
species = iris.target_names[iris.target]
result = {}

forest = RandomForestClassifier(20, max_depth=3, random_state=0).fit(table.values, iris.target)
session = onnxruntime.InferenceSession(to_onnx(forest, table.values[:1]).SerializeToString())
labels, rows = session.run(None, {"X": table.values})
result["forest's outputs"] = [output.type for output in session.get_outputs()]
result["forest's labels"] = labels.tolist()
result["forest's probabilities"] = [[row[label] for label in range(3)] for row in rows]

table["size"] = np.where(table["c"] > 4, "large", "small")
table.loc[::7, "a"] = np.nan
columns = ColumnTransformer(
    [
        ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), ["a", "b", "c", "d"]),
        ("categories", OneHotEncoder(handle_unknown="ignore"), ["size"]),
    ]
)
pipeline = make_pipeline(columns, LogisticRegression()).fit(table, species)
session = onnxruntime.InferenceSession(to_onnx(pipeline, table[:1]).SerializeToString())
table.loc[::11, "size"] = "unheard of"
labels, rows = session.run(None, {name: table[[name]].to_numpy() for name in table})
result["pipeline's labels"] = labels.tolist()
result["pipeline's classes"] = list(rows[0])
result["pipeline's probabilities"] = [list(row.values()) for row in rows]

records = table[["b", "c"]].to_dict("records")
regressor = make_pipeline(DictVectorizer(), Ridge()).fit(records, table["d"])
record_type = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
model = to_onnx(regressor, initial_types=[("record", record_type)])
session = onnxruntime.InferenceSession(model.SerializeToString())
result["regression"] = [session.run(None, {"record": record})[0].item() for record in records]

print(json.dumps(result))

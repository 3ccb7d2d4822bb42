// What the C++ programs share: their models' folder, and ways to print what the library answers.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

inline std::string folder;

inline std::string contents(const std::string& name) {
  std::ifstream file(folder + "/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline Ort::Session open(Ort::Env& env, const std::string& name,
                         const Ort::SessionOptions& options = Ort::SessionOptions()) {
  return {env, (folder + "/" + name + ".onnx").c_str(), options};
}

// A tensor over the vector's own memory.
template <typename T>
Ort::Value over(std::vector<T>& elements, std::vector<int64_t> shape) {
  auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(host, elements.data(), elements.size(), shape.data(),
                                  shape.size());
}

template <typename... Values>
std::vector<Ort::Value> list(Values... values) {
  std::vector<Ort::Value> all;
  (all.push_back(std::move(values)), ...);
  return all;
}

inline std::vector<Ort::Value> run(Ort::Session& session, std::vector<const char*> names,
                                   const std::vector<Ort::Value>& inputs,
                                   std::vector<const char*> outputs,
                                   const Ort::RunOptions& options = Ort::RunOptions(nullptr)) {
  return session.Run(options, names.data(), inputs.data(), inputs.size(), outputs.data(),
                     outputs.size());
}

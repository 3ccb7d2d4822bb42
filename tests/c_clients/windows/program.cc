// A program for Windows that is linked against onnxruntime. It takes the path of `dense.onnx`.

// MinGW lacks this annotation of Microsoft's.
#define _Frees_ptr_opt_
#include <onnxruntime_cxx_api.h>

#include <iostream>

int wmain(int, wchar_t **arguments) {
    Ort::Env environment;
    Ort::SessionOptions options;
    Ort::Session session(environment, arguments[1], options);

    float x[] = {5, 2};
    int64_t shape[] = {1, 2};
    auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    auto input = Ort::Value::CreateTensor(host, x, 2, shape, 2);
    const char *names[] = {"x", "y"};
    auto outputs = session.Run(Ort::RunOptions(), &names[0], &input, 1, &names[1], 1);
    std::cout << *outputs[0].GetTensorData<float>();

    try {
        options.RegisterCustomOpsLibrary(L"plugins/operators.dll");
    } catch (const Ort::Exception &exception) {
        std::cout << ", " << exception.what();
    }
    return 0;
}

// Call opserve through a client that is generated from its OpenAPI description. In this folder:
//
//	pip install openapi-generator-cli
//	curl -O http://127.0.0.1:8000/openapi.json
//	openapi-generator-cli generate -g go -i openapi.json -o opserve -p packageName=opserve,withGoMod=false
//	go run . http://127.0.0.1:8000
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"example/opserve"
)

func tensor(shape []int64, values ...any) opserve.OptionalTensorValue {
	result := opserve.NewTensor("float32", shape)
	result.SetData(opserve.TensorData{ArrayOfAny: &values})
	return opserve.OptionalTensorValue{Tensor: result}
}

func values(tensor opserve.Tensor) []any {
	return *tensor.GetData().ArrayOfAny
}

func must[T any](reply T, _ any, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return reply
}

func main() {
	config := opserve.NewConfiguration()
	config.Servers[0].URL = os.Args[1]
	client, ctx := opserve.NewAPIClient(config), context.Background()
	api := client.OperatorsAPI

	// Dropout draws random numbers, so backward takes the seed that forward returns.
	inputs := []opserve.OptionalTensorValue{tensor([]int64{4}, 1, 2, 3, 4)}
	forward := opserve.NewOpForward(inputs)
	forward.SetKwargs(opserve.Kwargs{MapmapOfStringAny: &map[string]any{"p": 0.5}})
	forward.SetIsTrain(true)
	result := must(api.ForwardOp(ctx, "Dropout").OpForward(*forward).Execute())
	fmt.Println("seed:", result.GetSeed())
	fmt.Println("output:", values(result.Outputs[0]))

	backward := opserve.NewOpBackward([]opserve.OptionalTensorValue{tensor([]int64{4}, 1, 1, 1, 1)}, inputs)
	backward.Kwargs, backward.IsTrain, backward.Seed = forward.Kwargs, forward.IsTrain, result.Seed
	grads := must(client.DerivativesOfOperatorsAPI.BackwardOp(ctx, "Dropout").OpBackward(*backward).Execute())
	fmt.Println("gradient:", values(*grads.InGrads[0]))

	var failure *opserve.GenericOpenAPIError
	if _, _, err := api.GetOp(ctx, "Dropuot").Execute(); errors.As(err, &failure) {
		fmt.Println("error:", failure.Model().(opserve.Error).Error.Code)
	}
}

// Kubernetes' suite for storage drivers that live outside its tree. All tests are upstream's: this only
// reads the flags and starts Ginkgo.
package main

import (
	"flag"
	"os"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"k8s.io/kubernetes/test/e2e/framework"
	"k8s.io/kubernetes/test/e2e/framework/config"

	// After a failure, print the events and pods of the test's namespace.
	_ "k8s.io/kubernetes/test/e2e/framework/debug/init"
	// Adds -storage.testdriver, which defines the tests.
	_ "k8s.io/kubernetes/test/e2e/storage/external"
)

type exitOnFailure struct{}

func (exitOnFailure) Fail() { os.Exit(1) }

func main() {
	flags := flag.CommandLine
	config.CopyFlags(config.Flags, flags)
	framework.RegisterCommonFlags(flags)
	framework.RegisterClusterFlags(flags)
	flag.Parse()
	framework.AfterReadingAllFlags(&framework.TestContext)

	gomega.RegisterFailHandler(framework.Fail)
	suite, reporter := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(exitOnFailure{}, "Headroom", suite, reporter)
}
